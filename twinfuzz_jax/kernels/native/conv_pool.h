// Convolution (stride 1), bias, ReLU and 2x2 max pooling as one CPU kernel.
//
// `forward` also returns each output's winner: which pixel of its window was
// largest, or kClosed where ReLU gave zero. Given the winners the block is
// trilinear in the image x, the weights w and the output y, and the other
// three calls each compute one of these from the other two. They visit open
// winners only, at most a quarter of the convolution's products.
//
// Images are NHWC and weights HWIO.

#ifndef TWINFUZZ_CONV_POOL_H_
#define TWINFUZZ_CONV_POOL_H_

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace twinfuzz {

constexpr int kClosed = 4;

struct Shape {
  int64_t batch;
  int height, width, channels;  // of x
  int kernel_h, kernel_w;       // of w
  int rows, cols, filters;      // of y
  int top, left;                // zero padding of x

  int64_t image_size() const { return int64_t{height} * width * channels; }
  int64_t output_size() const { return int64_t{rows} * cols * filters; }
  // One row of a patch is this many contiguous floats.
  int span() const { return kernel_w * channels; }
};

struct Kernels {
  const char* name;
  void (*forward)(Shape, const float* x, const float* w, const float* bias,
                  float* y, uint8_t* winners);
  using Linear = void (*)(Shape, const float*, const float*,
                          const uint8_t* winners, float* result);
  Linear image;    // (w, y) -> x
  Linear weights;  // (x, y) -> w
  Linear output;   // (x, w) -> y
};

// The part of one padded image that the pooled outputs depend on.
class Canvas {
 public:
  explicit Canvas(const Shape& s)
      : s_(s),
        height_(2 * s.rows + s.kernel_h - 1),
        pitch_((2 * s.cols + s.kernel_w - 1) * s.channels),
        pixels_(size_t{1} * height_ * pitch_ + kSlack) {}

  float* data() { return pixels_.data(); }
  int pitch() const { return pitch_; }
  int Window(int row, int col) const {
    return 2 * (row * pitch_ + col * s_.channels);
  }
  void Clear() { std::fill(pixels_.begin(), pixels_.end(), 0.0f); }

  void Load(const float* image) {
    for (int r = 0; r < Rows(); ++r)
      std::copy_n(image + r * s_.width * s_.channels, RowSize(), Row(r));
  }
  void Store(float* image) {
    std::fill_n(image, s_.image_size(), 0.0f);
    for (int r = 0; r < Rows(); ++r)
      std::copy_n(Row(r), RowSize(), image + r * s_.width * s_.channels);
  }

 private:
  // The last vector of a patch's row may reach past the row's end.
  static constexpr int kSlack = 16;

  int Rows() const { return std::min(s_.height, height_ - s_.top); }
  int RowSize() const {
    return std::min(s_.width * s_.channels, pitch_ - s_.left * s_.channels);
  }
  float* Row(int r) {
    return data() + (r + s_.top) * pitch_ + s_.left * s_.channels;
  }

  Shape s_;
  int height_, pitch_;
  std::vector<float> pixels_;
};

// A patch to add up: where it starts, and its factor.
struct Term {
  int offset;
  float scale;
};

// The loops are compiled once for each instruction set.
#define TWINFUZZ_TARGET
namespace portable {
constexpr char kName[] = "portable";
constexpr int kLanes = 4;
#include "conv_pool_loops.h"
}  // namespace portable
#undef TWINFUZZ_TARGET

#if defined(__x86_64__)
#define TWINFUZZ_TARGET __attribute__((target("avx2,fma")))
namespace avx2 {
constexpr char kName[] = "avx2";
constexpr int kLanes = 8;
#include "conv_pool_loops.h"
}  // namespace avx2
#undef TWINFUZZ_TARGET

#define TWINFUZZ_TARGET __attribute__((target("avx512f,fma")))
namespace avx512 {
constexpr char kName[] = "avx512";
constexpr int kLanes = 16;
#include "conv_pool_loops.h"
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

#endif  // TWINFUZZ_CONV_POOL_H_
