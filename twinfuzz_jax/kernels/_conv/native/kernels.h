// The CPU kernels: what they share, and a build for each instruction set.
//
// A convolution is trilinear in the image x, the weights w and the output y.
// Three calls each compute one of these from the other two, and so serve
// derivatives of any order. Images are NHWC and weights HWIO.

#ifndef TWINFUZZ_KERNELS_H_
#define TWINFUZZ_KERNELS_H_

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

namespace twinfuzz {

constexpr int kClosed = 4;

struct Shape {
  int64_t batch;
  int height, width, channels;  // of x
  int kernel_h, kernel_w;       // of w
  int rows, cols, filters;      // of y
  int top, left;                // zero padding of x, less than the kernel's size
  int stride_h = 1, stride_w = 1;

  int64_t image_size() const { return int64_t{height} * width * channels; }
  int64_t output_size() const { return int64_t{rows} * cols * filters; }
  // One row of a patch is this many contiguous floats.
  int span() const { return kernel_w * channels; }
  // The convolution that a pooled y is taken from.
  Shape unpooled() const {
    Shape s = *this;
    s.rows *= 2, s.cols *= 2;
    return s;
  }
};

// The arrays hold the calls (w, y) -> x, (x, y) -> w and (x, w) -> y.
struct Kernels {
  const char* name;
  void (*conv[3])(Shape, const float*, const float*, float* result);
  void (*depthwise)(Shape, int call, const float*, const float*, float* result);
  void (*forward)(Shape, const float* x, const float* w, const float* bias,
                  float* y, uint8_t* winners);
  void (*pooled[3])(Shape, const float*, const float*, const uint8_t* winners,
                    float* result);
};

// One image at (top, left) among zeros, cut off at `rows` by `cols` pixels. One that is
// made `as_view` is used only through `View`.
template <typename Value>
class Canvas {
 public:
  Canvas(int height, int width, int channels, int top, int left, int rows, int cols,
         bool as_view = false)
      : height_(height),
        line_(width * channels),
        pitch_(cols * channels),
        start_(top * pitch_ + left * channels),
        rows_(std::min(height, rows - top)),
        run_(std::min(width, cols - left) * channels),
        padded_(top > 0 || left > 0 || rows > height || cols != width),
        pixels_(padded_ || !as_view ? size_t{1} * rows * pitch_ + kSlack : 0) {}
  // As much of x as the outputs depend on.
  explicit Canvas(const Shape& s, bool as_view = false)
      : Canvas(s.height, s.width, s.channels, s.top, s.left,
               (s.rows - 1) * s.stride_h + s.kernel_h,
               (s.cols - 1) * s.stride_w + s.kernel_w, as_view) {}

  Value* data() { return pixels_.data(); }
  int pitch() const { return pitch_; }
  void Clear() { std::fill(pixels_.begin(), pixels_.end(), Value{}); }

  void Load(const Value* image) {
    for (int r = 0; r < rows_; ++r) std::copy_n(image + r * line_, run_, Row(r));
  }
  // The image on the canvas; or the image itself, if it needs no zeros around it.
  const Value* View(const Value* image) {
    if (!padded_) return image;
    Load(image);
    return data();
  }
  void Store(Value* image) {
    std::fill_n(image, height_ * line_, Value{});
    for (int r = 0; r < rows_; ++r) std::copy_n(Row(r), run_, image + r * line_);
  }

 private:
  // The last vector of a patch's row may reach past the row's end.
  static constexpr int kSlack = 16;

  Value* Row(int r) { return data() + start_ + r * pitch_; }

  int height_, line_, pitch_, start_, rows_, run_;
  bool padded_;
  std::vector<Value> pixels_;
};

// The loops are compiled once for each instruction set.
#define TWINFUZZ_TARGET
namespace portable {
constexpr char kName[] = "portable";
constexpr int kLanes = 4;
#include "build.h"
}  // namespace portable
#undef TWINFUZZ_TARGET

#if defined(__x86_64__)
#define TWINFUZZ_TARGET __attribute__((target("avx2,fma")))
namespace avx2 {
constexpr char kName[] = "avx2";
constexpr int kLanes = 8;
#include "build.h"
}  // namespace avx2
#undef TWINFUZZ_TARGET

#define TWINFUZZ_TARGET __attribute__((target("avx512f,fma")))
namespace avx512 {
constexpr char kName[] = "avx512";
constexpr int kLanes = 16;
#include "build.h"
}  // namespace avx512
#undef TWINFUZZ_TARGET
#endif

// What this processor can run, fastest first.
inline std::vector<Kernels> Supported() {
  std::vector<Kernels> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) found.push_back(avx512::kKernels);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found.push_back(avx2::kKernels);
#endif
  found.push_back(portable::kKernels);
  return found;
}

}  // namespace twinfuzz

#endif  // TWINFUZZ_KERNELS_H_
