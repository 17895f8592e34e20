// A convolution of any size and stride, and both of its gradients. Each is one
// matrix product whose left factor is read in place, through tables of offsets.

namespace conv {

using Offsets = std::vector<int>;
using Canvas = twinfuzz::Canvas<float>;

// first + i * down + j * right, for i < rows and j < cols, row by row.
inline Offsets Grid(int rows, int down, int cols, int right, int first = 0) {
  Offsets grid;
  grid.reserve(size_t{1} * rows * cols);
  for (int i = 0; i < rows; ++i)
    for (int j = 0; j < cols; ++j) grid.push_back(first + i * down + j * right);
  return grid;
}

// A product's right factor, cut into aligned panels two vectors wide.
class Panels {
 public:
  Panels(int depth, int width)
      : depth_(depth), width_(width), lines_(size_t{1} * depth * Vectors(width)) {}

  int width() const { return width_; }
  int Wide(int col) const { return width_ - col > kLanes ? 2 : 1; }
  float* Panel(int col) { return lines_[size_t{1} * depth_ * (col / kLanes)].lanes; }

  // b[first + k][j] = values[k * down + j * right], for k < count.
  TWINFUZZ_INLINE void Set(int first, int count, const float* values, int down,
                           int right) {
    for (int col = 0; col < width_; col += kLanes) {
      const int panel = col - col % (2 * kLanes), pitch = Wide(panel) * kLanes;
      const int lanes = std::min(width_ - col, kLanes);
      float* to = Panel(panel) + first * pitch + col - panel;
      int k = 0;
      for (; down == 1 && lanes == kLanes && k + kLanes <= count; k += kLanes) {
        Transpose(values + k + col * right, 4 * right, to, 4 * pitch);
        to += kLanes * pitch;
      }
      for (; k < count; ++k, to += pitch) {
        const float* from = values + k * down + col * right;
        if (right == 1 && lanes == kLanes) At(to) = At(from);
        else
          for (int j = 0; j < lanes; ++j) to[j] = from[j * right];
      }
    }
  }

 private:
  int depth_, width_;
  std::vector<Vector> lines_;
};

// out[outs[i] + j] = the sum over k of a[rows[i] + ks[k]] * b[k][j].
struct Product {
  Offsets rows, ks, outs;
  Panels b;
  bool add;  // To what `out` holds.
  // If not zero, `rows` come in eights of neighbouring pixels, and `ks` in threes of
  // kernel columns, this many floats apart: to the right, or if negative to the left.
  int slide = 0;
};

// One vector of outputs leaves a load for each product. But under a kernel three wide,
// each float that is loaded serves three neighbours.
TWINFUZZ_INLINE void Slide(const Product& p, const float* a, const float* b,
                           Floats (&sums)[8][1]) {
  const int64_t step = std::abs(p.slide), next = p.slide * kLanes;
  for (size_t line = 0; line < p.ks.size(); line += 3 * step) {
    const int64_t leftmost = line + (p.slide < 0 ? 2 * step : 0);
    for (int64_t c = 0; c < step; ++c) {
      const float *x = a + p.ks[leftmost] + c, *w = b + (leftmost + c) * kLanes;
      const Floats taps[3] = {At(w), At(w + next), At(w + 2 * next)};
      TWINFUZZ_UNROLL for (int t = 0; t < 10; ++t) {
        const float value = x[t * step];
        TWINFUZZ_UNROLL for (int j = 0; j < 3; ++j)
          if (t >= j && t - j < 8) sums[t - j][0] += value * taps[j];
      }
    }
  }
}

template <int kWide>
TWINFUZZ_TARGET void MultiplyPanel(Product& p, const float* a, int begin, int count,
                                   int col, float* out) {
  // As many accumulators as the registers hold.
  constexpr int kRows = kLanes == 16 || kWide == 1 ? 8 : 6;
  const int width = std::min(p.b.width() - col, kWide * kLanes);
  for (int first = begin; first < count; first += kRows) {
    const float* rows[kRows];
    TWINFUZZ_UNROLL for (int i = 0; i < kRows; ++i)
      rows[i] = a + p.rows[std::min(first + i, count - 1)];
    Floats sums[kRows][kWide] = {};
    const float* b = p.b.Panel(col);
    const bool slides = kWide == 1 && p.slide;
    if constexpr (kWide == 1)
      if (slides) Slide(p, rows[0], b, sums);
    for (size_t at = 0; at < (slides ? 0 : p.ks.size()); ++at) {
      const int64_t k = p.ks[at];
      TWINFUZZ_UNROLL for (int i = 0; i < kRows; ++i)
        TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v)
          sums[i][v] += rows[i][k] * At(b + v * kLanes);
      b += kWide * kLanes;
    }
    TWINFUZZ_UNROLL for (int i = 0; i < kRows; ++i) {
      if (first + i >= count) break;
      TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v) {
        float* to = out + p.outs[first + i] + col + v * kLanes;
        const Floats sum = sums[i][v];
        if (width >= (v + 1) * kLanes) {
          At(to) = p.add ? At(to) + sum : sum;
          continue;
        }
        float lanes[kLanes];
        At(lanes) = sum;
        for (int j = 0; j < width - v * kLanes; ++j)
          to[j] = p.add ? to[j] + lanes[j] : lanes[j];
      }
    }
  }
}

TWINFUZZ_INLINE void Multiply(Product& p, const float* a, float* out) {
  // A band of rows stays in the cache while all the panels pass over it.
  constexpr int kBand = 240;
  const int count = p.rows.size();
  for (int row = 0; row < count; row += kBand)
    for (int col = 0; col < p.b.width(); col += 2 * kLanes)
      (p.b.Wide(col) == 2 ? MultiplyPanel<2> : MultiplyPanel<1>)(
          p, a, row, std::min(row + kBand, count), col, out);
}

// Where each output pixel's patch starts on the canvas, and a patch's floats.
inline Offsets Pixels(const Shape& s, const Canvas& canvas, int rows) {
  return Grid(rows, s.stride_h * canvas.pitch(), s.cols, s.stride_w * s.channels);
}
inline Offsets Taps(const Shape& s, const Canvas& canvas) {
  return Grid(s.kernel_h, canvas.pitch(), s.span(), 1);
}

TWINFUZZ_TARGET inline void Output(Shape s, const float* x, const float* w, float* y) {
  Canvas canvas(s, true);
  const int taps = s.kernel_h * s.span();
  Product p = {Pixels(s, canvas, s.rows), Taps(s, canvas),
               Grid(1, 0, s.rows * s.cols, s.filters), {taps, s.filters}, false};
  p.b.Set(0, taps, w, s.filters, 1);
  if (s.kernel_w == 3 && s.stride_w == 1 && s.cols % 8 == 0) p.slide = s.channels;
  for (int64_t n = 0; n < s.batch; ++n)
    Multiply(p, canvas.View(x + n * s.image_size()), y + n * s.output_size());
}

TWINFUZZ_TARGET inline void Weights(Shape s, const float* x, const float* y, float* w) {
  Canvas canvas(s, true);
  const int taps = s.kernel_h * s.span();
  std::fill_n(w, taps * s.filters, 0.0f);
  // A few rows at a time, so that their panel stays in the cache.
  const int band = std::clamp(256 / s.cols, 1, s.rows);
  const Offsets pixels = Pixels(s, canvas, band);
  Product p = {Taps(s, canvas), {}, Grid(1, 0, taps, s.filters),
               {band * s.cols, s.filters}, true};
  for (int64_t n = 0; n < s.batch; ++n) {
    const float* image = canvas.View(x + n * s.image_size());
    for (int row = 0; row < s.rows; row += band) {
      const int count = std::min(band, s.rows - row) * s.cols;
      p.ks.assign(pixels.begin(), pixels.begin() + count);
      p.b.Set(0, count, y, s.filters, 1);
      y += count * s.filters;
      Multiply(p, image + row * s.stride_h * canvas.pitch(), w);
    }
  }
}

// Pixels of x that lie a whole stride apart meet the same taps of the kernel.
// Along one axis: how many of each, and the output under the first of both.
struct Phase {
  Phase(int start, int size, int kernel, int stride, int pad)
      : pixels((size - start + stride - 1) / stride),
        first_tap((start + pad) % stride),
        taps((kernel - first_tap + stride - 1) / stride),
        output((start + pad) / stride) {}
  int pixels, first_tap, taps, output;
};

TWINFUZZ_TARGET inline void Image(Shape s, const float* w, const float* y, float* x) {
  const int top = s.kernel_h - 1, left = s.kernel_w - 1;
  Canvas canvas(s.rows, s.cols, s.filters, top, left,
                top + (s.height - 1 + s.top) / s.stride_h + 1,
                left + (s.width - 1 + s.left) / s.stride_w + 1, true);
  const int pitch = canvas.pitch(), line = s.width * s.channels;
  std::vector<Product> products;
  for (int i = 0; i < std::min(s.stride_h, s.height); ++i) {
    for (int j = 0; j < std::min(s.stride_w, s.width); ++j) {
      const Phase down(i, s.height, s.kernel_h, s.stride_h, s.top);
      const Phase right(j, s.width, s.kernel_w, s.stride_w, s.left);
      Product p = {Grid(down.pixels, pitch, right.pixels, s.filters,
                        (top + down.output) * pitch + (left + right.output) * s.filters),
                   {},
                   Grid(down.pixels, s.stride_h * line, right.pixels,
                        s.stride_w * s.channels, i * line + j * s.channels),
                   {std::max(down.taps * right.taps * s.filters, 1), s.channels},
                   false};
      for (int u = 0; u < down.taps; ++u) {
        for (int v = 0; v < right.taps; ++v) {
          const int tap = (down.first_tap + u * s.stride_h) * s.kernel_w +
                          right.first_tap + v * s.stride_w;
          p.b.Set(p.ks.size(), s.filters, w + tap * s.channels * s.filters, 1, s.filters);
          for (int f = 0; f < s.filters; ++f) p.ks.push_back(f - u * pitch - v * s.filters);
        }
      }
      if (s.kernel_w == 3 && s.stride_w == 1 && s.width % 8 == 0) p.slide = -s.filters;
      products.push_back(std::move(p));
    }
  }
  for (int64_t n = 0; n < s.batch; ++n) {
    const float* output = canvas.View(y + n * s.output_size());
    for (Product& p : products) Multiply(p, output, x + n * s.image_size());
  }
}

}  // namespace conv
