// Convolution (stride 1), bias, ReLU and 2x2 max pooling as one kernel.
//
// `Forward` also returns each output's winner: which pixel of its window was
// largest, or kClosed where ReLU gave zero. Given the winners the block is
// trilinear too. Its linear calls visit open winners only, at most a quarter of
// the convolution's products.

namespace pooled {

using Canvas = twinfuzz::Canvas<float>;

// A patch to add up: where it starts, and its factor.
struct Term {
  int offset;
  float scale;
};

inline int Window(const Shape& s, const Canvas& canvas, int row, int col) {
  return 2 * (row * canvas.pitch() + col * s.channels);
}

TWINFUZZ_INLINE float Sum(const float* lanes) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  const Four* parts = reinterpret_cast<const Four*>(lanes);
  Four sum = parts[0];
  for (int i = 1; i < kLanes / 4; ++i) sum += parts[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// Pools `kWindows` windows at once for `kWide` vectors of filters: eight
// accumulators, enough to hide the latency of a multiply-add.
template <int kWindows, int kWide>
TWINFUZZ_TARGET void PoolFilters(const Shape& s, Canvas& canvas,
                                 const std::vector<int>& windows,
                                 const float* w, int w_pitch, const float* bias,
                                 float* y, int32_t* winners) {
  const int count = s.rows * s.cols, span = s.span();
  const int64_t pitch = canvas.pitch(), step = s.channels;
  for (int first = 0; first < count; first += kWindows) {
    Floats sums[kWindows][kWide][4] = {};
    const float* tap = w;
    for (int ky = 0; ky < s.kernel_h; ++ky) {
      const float* row = canvas.data() + ky * pitch;
      for (int j = 0; j < span; ++j, tap += w_pitch) {
        TWINFUZZ_UNROLL for (int i = 0; i < kWindows; ++i) {
          const float* x = row + windows[first + i] + j;
          TWINFUZZ_UNROLL for (int k = 0; k < 4; ++k) {
            const float pixel = x[(k >> 1) * pitch + (k & 1) * step];
            TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v)
              sums[i][v][k] += pixel * At(tap + v * kLanes);
          }
        }
      }
    }
    TWINFUZZ_UNROLL for (int i = 0; i < kWindows; ++i) {
      TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v) {
        Floats best = sums[i][v][0];
        Ints winner = {};
        TWINFUZZ_UNROLL for (int k = 1; k < 4; ++k) {
          // The first wins a tie, as in Keras and torch; NaN is passed on.
          const Floats next = sums[i][v][k];
          const Ints better = (next > best) | (next != next);
          best = better ? next : best;
          winner = better ? Ints{} + k : winner;
        }
        best += At(bias + v * kLanes);
        const Ints closed = best <= 0;
        const int at = (first + i) * s.filters + v * kLanes;
        At(y + at) = closed ? Floats{} : best;
        *reinterpret_cast<Ints*>(winners + at) =
            closed ? Ints{} + kClosed : winner;
      }
    }
  }
}

TWINFUZZ_TARGET inline void Forward(Shape s, const float* x, const float* w,
                                    const float* bias, float* y,
                                    uint8_t* winners) {
  if (narrow::Suits(s)) return narrow::Forward(s, x, w, bias, y, winners);
  Canvas canvas(s.unpooled());
  const int taps = s.kernel_h * s.span(), w_pitch = Vectors(s.filters) * kLanes;
  const int64_t size = s.output_size();
  std::vector<float> packed(size_t{1} * (taps + 1) * w_pitch);
  for (int t = 0; t <= taps; ++t)
    std::copy_n(t < taps ? w + t * s.filters : bias, s.filters,
                &packed[t * w_pitch]);
  // One window more, for the last pair of an odd count.
  std::vector<int> windows(s.rows * s.cols + 1);
  for (int p = 0; p < s.rows * s.cols; ++p)
    windows[p] = Window(s, canvas, p / s.cols, p % s.cols);
  std::vector<float> values(size + s.filters + kLanes);
  std::vector<int32_t> codes(values.size());

  for (int64_t n = 0; n < s.batch; ++n) {
    canvas.Load(x + n * s.image_size());
    // Last filters first: their partial vector spills into the next pixel's
    // first filters, which are written afterwards.
    for (int end = w_pitch; end > 0; end -= 2 * kLanes) {
      const int f = std::max(end - 2 * kLanes, 0);
      (end - f == kLanes ? PoolFilters<2, 1> : PoolFilters<1, 2>)(
          s, canvas, windows, &packed[f], w_pitch, &packed[taps * w_pitch + f],
          &values[f], &codes[f]);
    }
    std::copy_n(values.data(), size, y + n * size);
    const int32_t* __restrict from = codes.data();
    uint8_t* __restrict to = winners + n * size;
    for (int64_t i = 0; i < size; ++i) to[i] = static_cast<uint8_t>(from[i]);
  }
}

// The linear calls pair many patches of `source`, listed as terms, with one
// `block`, a tile of which stays in registers.
struct Patches {
  const float* source;
  int64_t source_pitch;
  const Term* terms;
  int count;
  float* block;
  int64_t block_pitch;
  float* dots;  // Null: block += scale * patch. Else dots[i] += block * patch i.
};

template <bool kDot, int kRows, int kWide>
TWINFUZZ_INLINE void Tile(const Patches& p, int row, int col) {
  const float* source = p.source + row * p.source_pitch + col;
  float* block = p.block + row * p.block_pitch + col;
  Floats tile[kRows][kWide];
  TWINFUZZ_UNROLL for (int r = 0; r < kRows; ++r)
    TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v)
      tile[r][v] = kDot ? At(block + r * p.block_pitch + v * kLanes) : Floats{};
  for (int i = 0; i < p.count; ++i) {
    const float* patch = source + p.terms[i].offset;
    const float scale = p.terms[i].scale;
    Floats dot = kDot ? At(p.dots + i * kLanes) : Floats{};
    TWINFUZZ_UNROLL for (int r = 0; r < kRows; ++r) {
      TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v) {
        const Floats value = At(patch + r * p.source_pitch + v * kLanes);
        if (kDot) dot += tile[r][v] * value;
        else tile[r][v] += scale * value;
      }
    }
    if (kDot) At(p.dots + i * kLanes) = dot;
  }
  if (kDot) return;
  TWINFUZZ_UNROLL for (int r = 0; r < kRows; ++r)
    TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v)
      At(block + r * p.block_pitch + v * kLanes) += tile[r][v];
}

// Covers `rows` by `vectors` with the largest tiles that fit.
template <bool kDot, int kRows = 6>
TWINFUZZ_INLINE void Tiles(const Patches& p, int rows, int vectors, int row = 0) {
  for (; row + kRows <= rows; row += kRows) {
    int v = 0;
    for (; v + 2 <= vectors; v += 2) Tile<kDot, kRows, 2>(p, row, v * kLanes);
    if (v < vectors) Tile<kDot, kRows, 1>(p, row, v * kLanes);
  }
  if constexpr (kRows > 1)
    if (row < rows) Tiles<kDot, kRows - 1>(p, rows, vectors, row);
}

// Each filter's weights as rows of whole vectors, with a border of zeros one
// pixel wide above, below and to the left.
class Filters {
 public:
  Filters(const Shape& s, int vectors)
      : s_(s),
        pitch_(s.channels + vectors * kLanes),
        values_(size_t{1} * (s.filters * (s.kernel_h + 1) + 1) * pitch_) {}

  int pitch() const { return pitch_; }
  float* data() { return values_.data(); }
  int Start(int filter) const {
    return (filter * (s_.kernel_h + 1) + 1) * pitch_ + s_.channels;
  }
  template <typename Visit>
  void InHwioOrder(Visit visit) {
    for (int ky = 0; ky < s_.kernel_h; ++ky)
      for (int j = 0; j < s_.span(); ++j)
        for (int f = 0; f < s_.filters; ++f)
          visit(values_[Start(f) + ky * pitch_ + j]);
  }

 private:
  Shape s_;
  int pitch_;
  std::vector<float> values_;
};

// One term per output, without branches so that the loop is vectorised.
TWINFUZZ_INLINE void MakeTerms(const std::vector<int>& starts,
                               const uint8_t* __restrict winners,
                               const float* __restrict y, int right, int down,
                               Term* __restrict terms) {
  for (size_t i = 0, size = starts.size(); i < size; ++i) {
    const int winner = winners[i];
    int32_t bits;
    std::memcpy(&bits, y + i, sizeof bits);
    bits &= -(winner < kClosed);
    terms[i].offset = starts[i] - (winner & 1) * right - (winner >> 1 & 1) * down;
    std::memcpy(&terms[i].scale, &bits, sizeof bits);
  }
}

TWINFUZZ_TARGET inline void Image(Shape s, const float* w, const float* y,
                                  const uint8_t* winners, float* x) {
  if (narrow::Suits(s)) return narrow::Image(s, w, y, winners, x);
  Canvas canvas(s.unpooled());
  // A window's four patches lie in one block, a pixel taller and wider. Reading
  // a filter from its border shifts it to the winner's place in that block.
  const int vectors = Vectors(s.span() + s.channels);
  Filters filters(s, vectors);
  filters.InHwioOrder([&](float& value) { value = *w++; });
  std::vector<int> starts(s.output_size());
  for (size_t i = 0; i < starts.size(); ++i) starts[i] = filters.Start(i % s.filters);
  std::vector<Term> terms(starts.size()), open(s.filters);

  for (int64_t n = 0; n < s.batch; ++n) {
    const uint8_t* won = winners + n * s.output_size();
    MakeTerms(starts, won, y + n * s.output_size(), s.channels, filters.pitch(),
              terms.data());
    canvas.Clear();
    // Down the columns, so overlapping blocks are stored and loaded alike.
    for (int col = 0; col < s.cols; ++col) {
      for (int row = 0; row < s.rows; ++row) {
        const int at = (row * s.cols + col) * s.filters;
        const Term* list = &terms[at];
        int count = s.filters;
        // With few filters, mispredicted loop ends cost more than adding zeros.
        if (s.filters > 8) {
          count = 0;
          for (int f = 0; f < s.filters; ++f) {
            open[count] = list[f];
            count += won[at + f] < kClosed;
          }
          list = open.data();
        }
        Tiles<false>({filters.data(), filters.pitch(), list, count,
                      canvas.data() + Window(s, canvas, row, col), canvas.pitch(), nullptr},
                     s.kernel_h + 1, vectors);
      }
    }
    canvas.Store(x + n * s.image_size());
  }
}

// Lists the patches that one filter won, and the outputs that they belong to.
TWINFUZZ_INLINE int ListWinners(const Shape& s, const Canvas& canvas, int filter,
                                const uint8_t* winners, Term* terms, int* outputs) {
  const int shifts[8] = {0, s.channels, canvas.pitch(),
                         canvas.pitch() + s.channels};
  int count = 0, at = filter;
  for (int row = 0; row < s.rows; ++row) {
    for (int col = 0; col < s.cols; ++col, at += s.filters) {
      const int winner = winners[at] & 7;
      terms[count].offset = Window(s, canvas, row, col) + shifts[winner];
      outputs[count] = at;
      count += winner < kClosed;
    }
  }
  return count;
}

TWINFUZZ_TARGET inline void Weights(Shape s, const float* x, const float* y,
                                    const uint8_t* winners, float* w) {
  if (narrow::Suits(s)) return narrow::Weights(s, x, y, winners, w);
  Canvas canvas(s.unpooled());
  const int vectors = Vectors(s.span());
  Filters filters(s, vectors);
  std::vector<Term> terms(s.rows * s.cols);
  std::vector<int> outputs(terms.size());
  for (int64_t n = 0; n < s.batch; ++n) {
    canvas.Load(x + n * s.image_size());
    const int64_t first = n * s.output_size();
    for (int f = 0; f < s.filters; ++f) {
      const int count = ListWinners(s, canvas, f, winners + first, terms.data(),
                                    outputs.data());
      for (int i = 0; i < count; ++i) terms[i].scale = y[first + outputs[i]];
      Tiles<false>({canvas.data(), canvas.pitch(), terms.data(), count,
                    filters.data() + filters.Start(f), filters.pitch(), nullptr},
                   s.kernel_h, vectors);
    }
  }
  filters.InHwioOrder([&](float& value) { *w++ = value; });
}

TWINFUZZ_TARGET inline void Output(Shape s, const float* x, const float* w,
                                   const uint8_t* winners, float* y) {
  if (narrow::Suits(s)) return narrow::Output(s, x, w, winners, y);
  Canvas canvas(s.unpooled());
  const int vectors = Vectors(s.span());
  Filters filters(s, vectors);
  filters.InHwioOrder([&](float& value) { value = *w++; });
  std::vector<Term> terms(s.rows * s.cols);
  std::vector<int> outputs(terms.size());
  std::vector<float> dots(terms.size() * kLanes);
  for (int64_t n = 0; n < s.batch; ++n) {
    canvas.Load(x + n * s.image_size());
    const int64_t first = n * s.output_size();
    std::fill_n(y + first, s.output_size(), 0.0f);
    for (int f = 0; f < s.filters; ++f) {
      const int count = ListWinners(s, canvas, f, winners + first, terms.data(),
                                    outputs.data());
      std::fill_n(dots.data(), count * kLanes, 0.0f);
      Tiles<true>({canvas.data(), canvas.pitch(), terms.data(), count,
                   filters.data() + filters.Start(f), filters.pitch(), dots.data()},
                  s.kernel_h, vectors);
      for (int i = 0; i < count; ++i) y[first + outputs[i]] = Sum(&dots[i * kLanes]);
    }
  }
}

}  // namespace pooled
