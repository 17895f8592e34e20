// Moves a few images between their own rows and vectors with one image in each lane.

// Interleaves the first halves of two vectors, or from kFrom = kLanes / 2 the second.
template <int kFrom, int... kIndex>
TWINFUZZ_INLINE Floats Zip(Floats a, Floats b, std::integer_sequence<int, kIndex...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + kIndex / 2 + kIndex % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFrom + kIndex / 2 + kIndex % 2 * kLanes)...});
#endif
}

// Copies a square of kLanes by kLanes words, transposed. Pitches are in bytes.
TWINFUZZ_INLINE void Transpose(const void* from, int64_t from_pitch, void* to,
                               int64_t to_pitch) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  constexpr int kHalf = kLanes / 2;
  Floats rows[kLanes], next[kLanes];
  TWINFUZZ_UNROLL for (int i = 0; i < kLanes; ++i)
    std::memcpy(&rows[i], static_cast<const char*>(from) + i * from_pitch, sizeof(Floats));
  TWINFUZZ_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    TWINFUZZ_UNROLL for (int i = 0; i < kHalf; ++i) {
      next[2 * i] = Zip<0>(rows[i], rows[i + kHalf], kAll);
      next[2 * i + 1] = Zip<kHalf>(rows[i], rows[i + kHalf], kAll);
    }
    TWINFUZZ_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
  TWINFUZZ_UNROLL for (int i = 0; i < kLanes; ++i)
    std::memcpy(static_cast<char*>(to) + i * to_pitch, &rows[i], sizeof(Floats));
}

// Up to kLanes rows of `bytes` each: vector i holds the i-th word of every row.
class Lanes {
 public:
  explicit Lanes(int64_t bytes)
      : bytes_(bytes), vectors_((bytes + kBlock - 1) / kBlock * kLanes) {}

  Vector* data() { return vectors_.data(); }
  void Clear() { std::fill(vectors_.begin(), vectors_.end(), Vector{}); }

  // From row `first` of the `count` at `rows`. Spare lanes are zero.
  TWINFUZZ_TARGET void Load(const void* rows, int64_t first, int64_t count) {
    const char* from = static_cast<const char*>(rows) + first * bytes_;
    for (int64_t at = 0; at < bytes_; at += kBlock) {
      if (first + kLanes <= count && at + kBlock <= bytes_) {
        Transpose(from + at, bytes_, data() + at / 4, kBlock);
        continue;
      }
      Vector edge[kLanes] = {};
      for (int i = 0; i < kLanes && first + i < count; ++i)
        std::memcpy(&edge[i], from + i * bytes_ + at, std::min(kBlock, bytes_ - at));
      Transpose(edge, kBlock, data() + at / 4, kBlock);
    }
  }

  TWINFUZZ_TARGET void Store(void* rows, int64_t first, int64_t count) {
    char* to = static_cast<char*>(rows) + first * bytes_;
    for (int64_t at = 0; at < bytes_; at += kBlock) {
      if (first + kLanes <= count && at + kBlock <= bytes_) {
        Transpose(data() + at / 4, kBlock, to + at, bytes_);
        continue;
      }
      Vector edge[kLanes];
      Transpose(data() + at / 4, kBlock, edge, kBlock);
      for (int i = 0; i < kLanes && first + i < count; ++i)
        std::memcpy(to + i * bytes_ + at, &edge[i], std::min(kBlock, bytes_ - at));
    }
  }

 private:
  static constexpr int64_t kBlock = sizeof(Vector);

  int64_t bytes_;
  std::vector<Vector> vectors_;
};
