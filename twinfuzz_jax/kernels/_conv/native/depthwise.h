// A depthwise convolution of any size and stride, and both of its gradients. Each pixel
// of each result is a sum of products of two pixels, channel by channel.

namespace depthwise {

// For each place along one axis of the result: the offsets of its terms' two factors.
using Terms = std::vector<std::vector<std::pair<int, int>>>;

// Of (x, w, y), number `wanted` is the result. `sizes` and `steps` are in that order.
inline Terms Along(int wanted, const int (&sizes)[3], const int (&steps)[3], int stride,
                   int pad) {
  const int a = wanted == 0 ? 1 : 0, b = wanted == 2 ? 1 : 2;
  Terms terms(sizes[wanted]);
  for (int out = 0; out < sizes[2]; ++out) {
    for (int tap = 0; tap < sizes[1]; ++tap) {
      const int at[3] = {out * stride + tap - pad, tap, out};
      if (0 <= at[0] && at[0] < sizes[0])
        terms[at[wanted]].emplace_back(at[a] * steps[a], at[b] * steps[b]);
    }
  }
  return terms;
}

// kWide vectors of one pixel, from channel c. The last may overlap the one before it.
template <int kWide>
TWINFUZZ_INLINE void Sum(const Terms::value_type& down, const Terms::value_type& across,
                         const float* a, const float* b, int c, int channels, bool add,
                         float* out) {
  int at[kWide];
  Floats sums[kWide];
  TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v) {
    at[v] = v + 1 < kWide ? c + v * kLanes : std::min(c + v * kLanes, channels - kLanes);
    sums[v] = add ? At(out + at[v]) : Floats{};
  }
  for (const auto& [a_row, b_row] : down)
    for (const auto& [a_col, b_col] : across)
      TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v)
        sums[v] += At(a + a_row + a_col + at[v]) * At(b + b_row + b_col + at[v]);
  TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v) At(out + at[v]) = sums[v];
}

// There must be at least one vector of channels.
TWINFUZZ_TARGET inline void Run(Shape s, int wanted, const float* a, const float* b,
                                float* result) {
  const int channels = s.channels;
  const Terms down = Along(wanted, {s.height, s.kernel_h, s.rows},
                           {s.width * channels, s.span(), s.cols * channels}, s.stride_h,
                           s.top);
  const Terms across = Along(wanted, {s.width, s.kernel_w, s.cols},
                             {channels, channels, channels}, s.stride_w, s.left);
  const int64_t per_image[3] = {s.image_size(), 0, s.output_size()};
  for (int64_t n = 0; n < s.batch; ++n) {
    const bool add = wanted == 1 && n > 0;
    float* out = result + n * per_image[wanted];
    for (const auto& rows : down) {
      for (const auto& cols : across) {
        // An overlapping vector stays with its neighbour, or it would be added twice.
        int c = 0;
        for (; Vectors(channels - c) > 5; c += 4 * kLanes)
          Sum<4>(rows, cols, a, b, c, channels, add, out);
        switch (Vectors(channels - c)) {
          case 1: Sum<1>(rows, cols, a, b, c, channels, add, out); break;
          case 2: Sum<2>(rows, cols, a, b, c, channels, add, out); break;
          case 3: Sum<3>(rows, cols, a, b, c, channels, add, out); break;
          case 4: Sum<4>(rows, cols, a, b, c, channels, add, out); break;
          default: Sum<5>(rows, cols, a, b, c, channels, add, out);
        }
        out += channels;
      }
    }
    a += per_image[wanted == 0 ? 1 : 0], b += per_image[wanted == 2 ? 1 : 2];
  }
}

}  // namespace depthwise
