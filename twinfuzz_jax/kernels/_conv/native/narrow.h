// conv_pool.h's four calls for a first layer, whose few filters would leave most of
// a wide vector empty. Here each lane holds another image.

namespace narrow {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Four winners share a lane.");

enum Call { kImage, kWeights, kOutput, kForward };
constexpr int kMostFilters = 6;  // Whose four pixels fit 32 registers.

// Elsewhere the transposing costs more than it saves.
inline bool Suits(const Shape& s) {
  return kLanes == 16 && s.batch >= kLanes / 2 && s.channels <= 4 && s.filters <= 8;
}

TWINFUZZ_INLINE Floats& Of(Vector& v) { return At(v.lanes); }
TWINFUZZ_INLINE Ints& Words(Vector& v) { return *reinterpret_cast<Ints*>(v.lanes); }

// A call's operands, for kLanes images at a time.
struct Block {
  Block(const Shape& shape, const float* weights, const float* biases = nullptr)
      : s(shape),
        w(weights),
        bias(biases),
        canvas(s.unpooled()),
        x(4 * s.image_size()),
        y(4 * s.output_size()),
        winners(s.output_size()) {}

  void Load(const float* images, int64_t first) {
    x.Load(images, first, s.batch);
    canvas.Load(x.data());
  }

  Shape s;
  const float *w, *bias;
  Canvas<Vector> canvas;
  Lanes x, y, winners;
  std::vector<Vector> sums;  // Of the weights' gradient.
};

TWINFUZZ_INLINE Ints Winner(Block& b, int output) {
  return Words(b.winners.data()[output / 4]) >> (output % 4 * 8) & 255;
}

// Pooling, bias and ReLU of one window.
TWINFUZZ_INLINE void Pool(Block& b, const Floats (&pixels)[4], int output, int filter) {
  Floats best = pixels[0];
  Ints winner = {};
  TWINFUZZ_UNROLL for (int k = 1; k < 4; ++k) {
    // The first wins a tie, as in Keras and torch; NaN is passed on.
    const Floats next = pixels[k];
    winner = next > best ? Ints{} + k : winner;
    best = next > best ? next : best;
    best = next != next ? next : best;
  }
  best += b.bias[filter];
  winner = best <= 0 ? Ints{} + kClosed : winner;
  Of(b.y.data()[output]) = best <= 0 ? Floats{} : best;
  Words(b.winners.data()[output / 4]) |= winner << (output % 4 * 8);
}

// One window and kFilters filters. Their outputs stay in registers over all taps.
template <Call kCall, int kFilters>
TWINFUZZ_INLINE void Window(Block& b, int row, int col, int filter) {
  const Shape& s = b.s;
  const int output = (row * s.cols + col) * s.filters + filter;
  Floats tile[kFilters][4] = {};
  if constexpr (kCall == kImage || kCall == kWeights) {
    TWINFUZZ_UNROLL for (int f = 0; f < kFilters; ++f) {
      const Ints winner = Winner(b, output + f);
      TWINFUZZ_UNROLL for (int k = 0; k < 4; ++k)
        tile[f][k] = winner == k ? Of(b.y.data()[output + f]) : Floats{};
    }
  }

  // Taps that meet only padding are left out.
  const int top = s.top - 2 * row, left = s.left - 2 * col;
  const int begin = std::max(left - 1, 0) * s.channels;
  const int end = std::min(s.kernel_w, s.width + left) * s.channels;
  const int bottom = std::min(s.kernel_h, s.height + top);
  const int64_t pitch = b.canvas.pitch(), step = s.channels, filters = s.filters;
  for (int ky = std::max(top - 1, 0); ky < bottom; ++ky) {
    Vector* x = b.canvas.data() + (2 * row + ky) * pitch + 2 * col * step + begin;
    const int64_t tap = (ky * s.span() + begin) * filters + filter;
    const float* w = kCall == kWeights ? nullptr : b.w + tap;
    Vector* sums = kCall == kWeights ? &b.sums[tap] : nullptr;
    for (int j = begin; j < end; ++j, ++x) {
      Vector* const at[4] = {x, x + step, x + pitch, x + pitch + step};
      Floats pixels[4] = {};
      if constexpr (kCall != kImage) {
        TWINFUZZ_UNROLL for (int k = 0; k < 4; ++k) pixels[k] = Of(*at[k]);
      }
      TWINFUZZ_UNROLL for (int f = 0; f < kFilters; ++f) {
        if constexpr (kCall == kWeights) {
          Floats sum = Of(sums[f]);
          TWINFUZZ_UNROLL for (int k = 0; k < 4; ++k) sum += pixels[k] * tile[f][k];
          Of(sums[f]) = sum;
        } else {
          TWINFUZZ_UNROLL for (int k = 0; k < 4; ++k) {
            if (kCall == kImage) pixels[k] += w[f] * tile[f][k];
            else tile[f][k] += w[f] * pixels[k];
          }
        }
      }
      if constexpr (kCall == kImage) {
        TWINFUZZ_UNROLL for (int k = 0; k < 4; ++k) Of(*at[k]) += pixels[k];
      }
      if (kCall == kWeights) sums += filters;
      else w += filters;
    }
  }

  TWINFUZZ_UNROLL for (int f = 0; f < kFilters; ++f) {
    if constexpr (kCall == kForward) Pool(b, tile[f], output + f, filter + f);
    if constexpr (kCall == kOutput) {
      const Ints winner = Winner(b, output + f);
      Floats picked = {};
      TWINFUZZ_UNROLL for (int k = 0; k < 4; ++k) picked = winner == k ? tile[f][k] : picked;
      Of(b.y.data()[output + f]) = picked;
    }
  }
}

// Covers every window, with as many filters at once as fit.
template <Call kCall, int kFilters = kMostFilters>
TWINFUZZ_TARGET void Windows(Block& b, int filter = 0) {
  for (; filter + kFilters <= b.s.filters; filter += kFilters)
    for (int row = 0; row < b.s.rows; ++row)
      for (int col = 0; col < b.s.cols; ++col)
        Window<kCall, kFilters>(b, row, col, filter);
  if constexpr (kFilters > 1) Windows<kCall, kFilters - 1>(b, filter);
}

inline void Forward(Shape s, const float* x, const float* w, const float* bias, float* y,
                    uint8_t* winners) {
  Block b(s, w, bias);
  for (int64_t n = 0; n < s.batch; n += kLanes) {
    b.Load(x, n);
    b.winners.Clear();
    Windows<kForward>(b);
    b.y.Store(y, n, s.batch);
    b.winners.Store(winners, n, s.batch);
  }
}

inline void Image(Shape s, const float* w, const float* y, const uint8_t* winners,
                  float* x) {
  Block b(s, w);
  for (int64_t n = 0; n < s.batch; n += kLanes) {
    b.y.Load(y, n, s.batch);
    b.winners.Load(winners, n, s.batch);
    b.canvas.Clear();
    Windows<kImage>(b);
    b.canvas.Store(b.x.data());
    b.x.Store(x, n, s.batch);
  }
}

inline void Weights(Shape s, const float* x, const float* y, const uint8_t* winners,
                    float* w) {
  Block b(s, nullptr);
  b.sums.resize(size_t{1} * s.kernel_h * s.span() * s.filters);
  for (int64_t n = 0; n < s.batch; n += kLanes) {
    b.Load(x, n);
    b.y.Load(y, n, s.batch);
    b.winners.Load(winners, n, s.batch);
    Windows<kWeights>(b);
  }
  for (const Vector& sum : b.sums)
    *w++ = std::accumulate(sum.lanes, sum.lanes + kLanes, 0.0f);
}

inline void Output(Shape s, const float* x, const float* w, const uint8_t* winners,
                   float* y) {
  Block b(s, w);
  for (int64_t n = 0; n < s.batch; n += kLanes) {
    b.Load(x, n);
    b.winners.Load(winners, n, s.batch);
    Windows<kOutput>(b);
    b.y.Store(y, n, s.batch);
  }
}

}  // namespace narrow
