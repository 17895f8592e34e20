// 3x3 convolutions at stride 1, by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).
//
// A tile of 4x4 outputs takes 36 products for each channel and filter, instead of 144.
// The tile's 6x6 inputs, its outputs and the kernel are each transformed to 36 planes.
// In each plane, the convolution and its gradients are plain matrix products.

namespace winograd {

// The interpolation points are 0, +-kA, +-kB and infinity. These round several times
// less than the usual 1 and 2.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
constexpr float kScale0 = 1 / (kA2 * kB2), kScaleA = 1 / (2 * kA2 * (kA2 - kB2)),
                kScaleB = 1 / (2 * kB2 * (kB2 - kA2));
constexpr int kPlanes = 36;
// So many tiles, channels and filters at a time stay in the second-level cache.
constexpr int kTiles = 64, kDepth = 64, kWidth = 2 * kLanes;

// The transforms along one axis. Each `From` is the transpose of a map to the planes.
struct ToPlanesOfX {
  static constexpr int kIn = 6, kOut = 6;
  static TWINFUZZ_INLINE void Line(const Floats* d, Floats* r) {
    const Floats even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
    const Floats even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
    r[0] = kA2 * kB2 * d[0] + (d[4] - (kA2 + kB2) * d[2]);
    r[1] = even_a + kA * odd_a, r[2] = even_a - kA * odd_a;
    r[3] = even_b + kB * odd_b, r[4] = even_b - kB * odd_b;
    r[5] = kA2 * kB2 * d[1] + (d[5] - (kA2 + kB2) * d[3]);
  }
};
struct ToPlanesOfW {
  static constexpr int kIn = 3, kOut = 6;
  static TWINFUZZ_INLINE void Line(const Floats* d, Floats* r) {
    const Floats even_a = kScaleA * d[0] + kScaleA * kA2 * d[2];
    const Floats even_b = kScaleB * d[0] + kScaleB * kB2 * d[2];
    r[0] = kScale0 * d[0], r[5] = d[2];
    r[1] = even_a + kScaleA * kA * d[1], r[2] = even_a - kScaleA * kA * d[1];
    r[3] = even_b + kScaleB * kB * d[1], r[4] = even_b - kScaleB * kB * d[1];
  }
};
struct FromPlanesOfW {
  static constexpr int kIn = 6, kOut = 3;
  static TWINFUZZ_INLINE void Line(const Floats* d, Floats* r) {
    const Floats even_a = kScaleA * (d[1] + d[2]), even_b = kScaleB * (d[3] + d[4]);
    r[0] = kScale0 * d[0] + even_a + even_b;
    r[1] = kScaleA * kA * (d[1] - d[2]) + kScaleB * kB * (d[3] - d[4]);
    r[2] = kA2 * even_a + (kB2 * even_b + d[5]);
  }
};
struct ToPlanesOfY {
  static constexpr int kIn = 4, kOut = 6;
  static TWINFUZZ_INLINE void Line(const Floats* d, Floats* r) {
    const Floats even_a = d[0] + kA2 * d[2], odd_a = d[1] + kA2 * d[3];
    const Floats even_b = d[0] + kB2 * d[2], odd_b = d[1] + kB2 * d[3];
    r[0] = d[0], r[5] = d[3];
    r[1] = even_a + kA * odd_a, r[2] = even_a - kA * odd_a;
    r[3] = even_b + kB * odd_b, r[4] = even_b - kB * odd_b;
  }
};
struct FromPlanesOfY {
  static constexpr int kIn = 6, kOut = 4;
  static TWINFUZZ_INLINE void Line(const Floats* d, Floats* r) {
    const Floats even_a = d[1] + d[2], odd_a = d[1] - d[2];
    const Floats even_b = d[3] + d[4], odd_b = d[3] - d[4];
    r[0] = d[0] + even_a + even_b;
    r[1] = kA * odd_a + kB * odd_b;
    r[2] = kA2 * even_a + kB2 * even_b;
    r[3] = kA * kA2 * odd_a + (kB * kB2 * odd_b + d[5]);
  }
};

// Transforms a square of vectors along both axes. Its i-th is at from[i] + from_at.
template <typename Map, bool kAdd = false>
TWINFUZZ_TARGET void Transform(const float* const* from, int64_t from_at,
                               float* const* to, int64_t to_at) {
  Floats half[Map::kOut][Map::kIn], line[Map::kIn], result[Map::kOut];
  TWINFUZZ_UNROLL for (int j = 0; j < Map::kIn; ++j) {
    TWINFUZZ_UNROLL for (int i = 0; i < Map::kIn; ++i)
      line[i] = At(from[i * Map::kIn + j] + from_at);
    Map::Line(line, result);
    TWINFUZZ_UNROLL for (int i = 0; i < Map::kOut; ++i) half[i][j] = result[i];
  }
  TWINFUZZ_UNROLL for (int i = 0; i < Map::kOut; ++i) {
    Map::Line(half[i], result);
    TWINFUZZ_UNROLL for (int j = 0; j < Map::kOut; ++j) {
      float* place = to[i * Map::kOut + j] + to_at;
      At(place) = kAdd ? At(place) + result[j] : result[j];
    }
  }
}

// Matrices of one size, not initialised.
struct Planes {
  // An odd number of vectors apart, so that they do not share their sets in the cache.
  explicit Planes(int floats, int count = kPlanes)
      : vectors(new Vector[size_t{1} * count * (Vectors(floats) | 1)]) {
    for (int i = 0; i < count; ++i) at[i] = vectors[i * (Vectors(floats) | 1)].lanes;
  }
  std::unique_ptr<Vector[]> vectors;
  float* at[kPlanes];
};

// out[i][j] (+)= the sum over k of a[i * down + k * right] * b[k][j], for kWide vectors.
template <int kWide>
TWINFUZZ_TARGET void Multiply(const float* a, int64_t down, int64_t right, const float* b,
                              int count, int depth, bool add, float* out) {
  constexpr int kRows = kLanes == 16 || kWide == 1 ? 8 : 6, kPitch = kWide * kLanes;
  for (int first = 0; first < count; first += kRows, out += kRows * kPitch) {
    const float* rows[kRows];
    TWINFUZZ_UNROLL for (int i = 0; i < kRows; ++i)
      rows[i] = a + std::min(first + i, count - 1) * down;
    Floats sums[kRows][kWide] = {};
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k)
      TWINFUZZ_UNROLL for (int i = 0; i < kRows; ++i)
        TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v)
          sums[i][v] += rows[i][k * right] * At(b + k * kPitch + v * kLanes);
    TWINFUZZ_UNROLL for (int i = 0; i < kRows; ++i) {
      if (first + i >= count) break;
      TWINFUZZ_UNROLL for (int v = 0; v < kWide; ++v) {
        float* to = out + i * kPitch + v * kLanes;
        At(to) = add ? At(to) + sums[i][v] : sums[i][v];
      }
    }
  }
}

// The tiles of all images, a block at a time, and that block's planes.
class Block {
 public:
  explicit Block(const Shape& shape)
      : s_(shape),
        capacity_(EvenShare(s_.batch * ((s_.rows + 3) / 4) * ((s_.cols + 3) / 4))),
        outside_(std::max(s_.channels, s_.filters)),
        x(capacity_ * s_.channels),
        w(kDepth * kWidth),
        y(capacity_ * kWidth) {}

  // Moves to the next tiles, and transforms their inputs. False after the last.
  TWINFUZZ_TARGET bool Next(const float* images) {
    for (count = 0; count < capacity_ && next_.image < s_.batch; ++count) {
      corners_[count] = next_;
      if ((next_.col += 4) >= s_.cols) next_.col = 0, next_.row += 4;
      if (next_.row >= s_.rows) next_.row = 0, ++next_.image;
    }
    std::fill(outside_.begin(), outside_.end(), 0.0f);
    for (int t = 0; t < count; ++t) {
      const float* pixels[36];
      Locate<6>(t, images, s_.height, s_.width, s_.channels, s_.top, s_.left, pixels);
      for (int c = 0; c < s_.channels; c += kDepth)
        for (int v = 0; v < Depth(c); v += kLanes)
          Transform<ToPlanesOfX>(pixels, c + v, x.at, Start(c) + t * Depth(c) + v);
    }
    return count > 0;
  }

  template <typename Float>
  void Outputs(int t, Float* outputs, Float** pixels) {
    Locate<4>(t, outputs, s_.rows, s_.cols, s_.filters, 0, 0, pixels);
  }

  // Of the channels from c on, how many go together, and where in a plane of x.
  int Depth(int c) const { return std::min(kDepth, s_.channels - c); }
  int Start(int c) const { return c * capacity_; }

 private:
  // Blocks of about equal size, since each one transforms all the weights.
  static int EvenShare(int64_t tiles) {
    const int64_t blocks = (tiles + kTiles - 1) / kTiles;
    return ((tiles + blocks - 1) / blocks + 7) / 8 * 8;
  }

  // The square of pixels under a tile. Those beyond the image share a spare one.
  template <int kSide, typename Float>
  void Locate(int t, Float* images, int height, int width, int channels, int top,
              int left, Float** pixels) {
    const int row = corners_[t].row - top, col = corners_[t].col - left;
    const int64_t first = ((corners_[t].image * height + row) * width + col) * channels;
    const bool inside =
        row >= 0 && col >= 0 && row + kSide <= height && col + kSide <= width;
    TWINFUZZ_UNROLL for (int i = 0; i < kSide; ++i)
      TWINFUZZ_UNROLL for (int j = 0; j < kSide; ++j)
        *pixels++ =
            inside || (0 <= row + i && row + i < height && 0 <= col + j && col + j < width)
                ? images + (first + (i * width + j) * channels)
                : outside_.data();
  }

  Shape s_;
  struct Corner {
    int64_t image;
    int row, col;
  } corners_[kTiles], next_ = {};
  int capacity_;
  std::vector<float> outside_;

 public:
  int count = 0;
  Planes x, w, y;  // [tile][channel], [channel][filter] and [tile][filter].
};

// If `turned`, w is that of the transposed convolution: flipped, and filters first.
TWINFUZZ_TARGET inline void Convolve(Shape s, const float* x, const float* w, bool turned,
                                     float* y) {
  Block block(s);
  Planes copy(kDepth * kWidth, 9);
  const float* taps[9];
  for (int i = 0; i < 9; ++i) taps[i] = w + (turned ? 8 - i : i) * s.channels * s.filters;
  while (block.Next(x)) {
    for (int f = 0; f < s.filters; f += kWidth) {
      const int width = std::min(kWidth, s.filters - f);
      for (int c = 0; c < s.channels; c += kDepth) {
        const int depth = block.Depth(c);
        for (int i = 0; turned && i < 9; ++i)
          for (int v = 0; v < width; v += kLanes)
            for (int k = 0; k < depth; k += kLanes)
              Transpose(taps[i] + (f + v) * s.channels + c + k, 4 * s.channels,
                        copy.at[i] + k * width + v, 4 * width);
        for (int k = 0; k < depth; ++k)
          for (int v = 0; v < width; v += kLanes)
            Transform<ToPlanesOfW>(turned ? copy.at : taps,
                                   turned ? k * width + v : (c + k) * s.filters + f + v,
                                   block.w.at, k * width + v);
        for (int p = 0; p < kPlanes; ++p)
          (width == kWidth ? Multiply<2> : Multiply<1>)(
              block.x.at[p] + block.Start(c), depth, 1, block.w.at[p], block.count, depth,
              c > 0, block.y.at[p]);
      }
      for (int t = 0; t < block.count; ++t) {
        float* pixels[16];
        block.Outputs(t, y, pixels);
        for (int v = 0; v < width; v += kLanes)
          Transform<FromPlanesOfY>(block.y.at, t * width + v, pixels, f + v);
      }
    }
  }
}

// It does not depend on the batch, so an image's result does not depend on its chunk.
inline bool Suits(const Shape& s) {
  return s.kernel_h == 3 && s.kernel_w == 3 && s.stride_h == 1 && s.stride_w == 1 &&
         s.channels % 16 == 0 && s.filters % 16 == 0;
}

TWINFUZZ_TARGET inline void Output(Shape s, const float* x, const float* w, float* y) {
  Suits(s) ? Convolve(s, x, w, false, y) : conv::Output(s, x, w, y);
}

TWINFUZZ_TARGET inline void Image(Shape s, const float* w, const float* y, float* x) {
  const Shape turned = {s.batch,  s.rows,  s.cols,     s.filters, 3,         3,
                        s.height, s.width, s.channels, 2 - s.top, 2 - s.left};
  Suits(s) ? Convolve(turned, y, w, true, x) : conv::Image(s, w, y, x);
}

TWINFUZZ_TARGET inline void Weights(Shape s, const float* x, const float* y, float* w) {
  if (!Suits(s)) return conv::Weights(s, x, y, w);
  Block block(s);
  float* taps[9];
  for (int i = 0; i < 9; ++i) taps[i] = w + i * s.channels * s.filters;
  std::fill_n(w, 9 * s.channels * s.filters, 0.0f);
  while (block.Next(x)) {
    for (int f = 0; f < s.filters; f += kWidth) {
      const int width = std::min(kWidth, s.filters - f);
      for (int t = 0; t < block.count; ++t) {
        const float* pixels[16];
        block.Outputs(t, y, pixels);
        for (int v = 0; v < width; v += kLanes)
          Transform<ToPlanesOfY>(pixels, f + v, block.y.at, t * width + v);
      }
      for (int c = 0; c < s.channels; c += kDepth) {
        const int depth = block.Depth(c);
        for (int p = 0; p < kPlanes; ++p)
          (width == kWidth ? Multiply<2> : Multiply<1>)(
              block.x.at[p] + block.Start(c), 1, depth, block.y.at[p], depth, block.count,
              false, block.w.at[p]);
        for (int k = 0; k < depth; ++k)
          for (int v = 0; v < width; v += kLanes)
            Transform<FromPlanesOfW, true>(block.w.at, k * width + v, taps,
                                           (c + k) * s.filters + f + v);
      }
    }
  }
}

}  // namespace winograd
