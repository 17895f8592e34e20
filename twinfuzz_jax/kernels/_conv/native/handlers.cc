// Exposes kernels.h to XLA. `_native.py` loads this library with ctypes.

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

#define TWINFUZZ_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

namespace ffi = xla::ffi;
using Floats = ffi::BufferR4<ffi::F32>;
using Bytes = ffi::BufferR4<ffi::U8>;

twinfuzz::Kernels kernels = twinfuzz::Supported().front();

twinfuzz::Shape ShapeOf(const Floats& x, const Floats& w, const Floats& y,
                        int32_t top, int32_t left) {
  auto size = [](const Floats& a, int axis) {
    return static_cast<int>(a.dimensions()[axis]);
  };
  return {x.dimensions()[0], size(x, 1), size(x, 2), size(x, 3), size(w, 0),
          size(w, 1),        size(y, 1), size(y, 2), size(y, 3), top, left};
}

ffi::Error Forward(Floats x, Floats w, ffi::BufferR1<ffi::F32> bias,
                   ffi::Result<Floats> y, ffi::Result<Bytes> winners,
                   int32_t top, int32_t left) {
  kernels.forward(ShapeOf(x, w, *y, top, left), x.typed_data(), w.typed_data(),
                  bias.typed_data(), y->typed_data(), winners->typed_data());
  return ffi::Error::Success();
}

// Of (x, w, y), number `wanted` is the result, and the other two are given in order.
twinfuzz::Shape ShapeOf(int32_t wanted, const Floats& a, const Floats& b,
                        const Floats& result, int32_t top, int32_t left) {
  return wanted == 0   ? ShapeOf(result, a, b, top, left)
         : wanted == 1 ? ShapeOf(a, result, b, top, left)
                       : ShapeOf(a, b, result, top, left);
}

ffi::Error Linear(Floats a, Floats b, Bytes winners, ffi::Result<Floats> result,
                  int32_t wanted, int32_t top, int32_t left) {
  kernels.pooled[wanted](ShapeOf(wanted, a, b, *result, top, left), a.typed_data(),
                         b.typed_data(), winners.typed_data(), result->typed_data());
  return ffi::Error::Success();
}

ffi::Error Conv(Floats a, Floats b, ffi::Result<Floats> result, int32_t wanted,
                int32_t top, int32_t left, int32_t stride_h, int32_t stride_w) {
  twinfuzz::Shape shape = ShapeOf(wanted, a, b, *result, top, left);
  shape.stride_h = stride_h, shape.stride_w = stride_w;
  // Only a depthwise kernel has fewer channels than the image.
  if ((wanted == 0 ? a : wanted == 1 ? *result : b).dimensions()[2] < shape.channels)
    kernels.depthwise(shape, wanted, a.typed_data(), b.typed_data(), result->typed_data());
  else
    kernels.conv[wanted](shape, a.typed_data(), b.typed_data(), result->typed_data());
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kConv, Conv,
                       ffi::Ffi::Bind()
                           .Arg<Floats>()
                           .Arg<Floats>()
                           .Ret<Floats>()
                           .Attr<int32_t>("wanted")
                           .Attr<int32_t>("top")
                           .Attr<int32_t>("left")
                           .Attr<int32_t>("stride_h")
                           .Attr<int32_t>("stride_w"));

XLA_FFI_DEFINE_HANDLER(kForward, Forward,
                       ffi::Ffi::Bind()
                           .Arg<Floats>()
                           .Arg<Floats>()
                           .Arg<ffi::BufferR1<ffi::F32>>()
                           .Ret<Floats>()
                           .Ret<Bytes>()
                           .Attr<int32_t>("top")
                           .Attr<int32_t>("left"));

XLA_FFI_DEFINE_HANDLER(kLinear, Linear,
                       ffi::Ffi::Bind()
                           .Arg<Floats>()
                           .Arg<Floats>()
                           .Arg<Bytes>()
                           .Ret<Floats>()
                           .Attr<int32_t>("wanted")
                           .Attr<int32_t>("top")
                           .Attr<int32_t>("left"));

}  // namespace

TWINFUZZ_EXPORT XLA_FFI_Error* twinfuzz_conv(XLA_FFI_CallFrame* frame) {
  return kConv(frame);
}

TWINFUZZ_EXPORT XLA_FFI_Error* twinfuzz_forward(XLA_FFI_CallFrame* frame) {
  return kForward(frame);
}

TWINFUZZ_EXPORT XLA_FFI_Error* twinfuzz_linear(XLA_FFI_CallFrame* frame) {
  return kLinear(frame);
}

// Selects the named code, or the fastest for "". Null if it cannot run here.
TWINFUZZ_EXPORT const char* twinfuzz_select(const char* name) {
  for (const twinfuzz::Kernels& candidate : twinfuzz::Supported()) {
    if (*name == '\0' || std::strcmp(name, candidate.name) == 0) {
      kernels = candidate;
      return kernels.name;
    }
  }
  return nullptr;
}
