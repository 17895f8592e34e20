// Holds every build of the loops to naive ones over random shapes. Buffers have
// their exact sizes, so that AddressSanitizer sees any access past an end.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "kernels.h"

// AVX-512's vector width, for processors that lack its instructions.
#define TWINFUZZ_TARGET
namespace twinfuzz::wide {
constexpr char kName[] = "sixteen lanes";
constexpr int kLanes = 16;
#include "build.h"
}  // namespace twinfuzz::wide

namespace {

using Array = std::vector<float>;
std::mt19937 random_bits(0);

int Between(int low, int high) { return low + random_bits() % (high - low + 1); }

// Small whole numbers: every sum is exact, and ties are common.
Array Random(int64_t size) {
  Array values(size);
  for (float& value : values) value = Between(-3, 3);
  return values;
}

// Visits the (image, weight) index pairs behind one pixel of output `at`.
// A pooled output's window counts as a stride of 2.
template <typename Visit>
void Products(const twinfuzz::Shape& s, int at, int pixel, Visit visit) {
  const int f = at % s.filters, col = at / s.filters % s.cols;
  const int row = at / s.filters / s.cols % s.rows, n = at / s.output_size();
  for (int t = 0; t < s.kernel_h * s.span(); ++t) {
    const int y = s.stride_h * row + pixel / 2 + t / s.span() - s.top;
    const int x = s.stride_w * col + pixel % 2 + t % s.span() / s.channels - s.left;
    if (y >= 0 && y < s.height && x >= 0 && x < s.width)
      visit(((n * s.height + y) * s.width + x) * s.channels + t % s.channels,
            t * s.filters + f);
  }
}

twinfuzz::Shape RandomShape() {
  twinfuzz::Shape s;
  s.batch = Between(1, 3), s.channels = Between(1, 7), s.filters = Between(1, 40);
  s.kernel_h = Between(1, 8), s.kernel_w = Between(1, 8);
  s.top = Between(0, s.kernel_h - 1), s.left = Between(0, s.kernel_w - 1);
  s.height = s.kernel_h - s.top + Between(1, 5);
  s.width = s.kernel_w - s.left + Between(1, 5);
  return s;
}

// Winograd's transforms round, but far less than any wrong term would change a sum.
bool Near(const Array& a, const Array& b) {
  return std::equal(a.begin(), a.end(), b.begin(),
                    [](float x, float y) { return std::abs(x - y) < 0.02f; });
}

bool CheckConv(const twinfuzz::Kernels& kernels, int trial) {
  twinfuzz::Shape s = RandomShape();
  if (trial % 2) std::swap(s.channels, s.filters);
  if (trial % 50 == 0) s.height += 40, s.width += 40, s.filters = 2;
  s.stride_h = Between(1, 3), s.stride_w = Between(1, 3);
  s.rows = (s.height + s.top - Between(1, s.kernel_h)) / s.stride_h + 1;
  s.cols = (s.width + s.left - Between(1, s.kernel_w)) / s.stride_w + 1;
  if (trial % 3 == 0)  // Rows that slide.
    s.kernel_w = 3, s.stride_w = s.left = 1, s.cols = s.width = 8 * Between(1, 2);
  const bool winograd = trial % 10 == 1;
  if (winograd) {
    s.kernel_h = s.kernel_w = 3, s.stride_h = s.stride_w = 1;
    s.channels = 16 * Between(1, 5), s.filters = 16 * Between(1, 5);
    s.top = Between(0, 2), s.left = Between(0, 2);
    s.height = Between(3, 7), s.width = Between(3, 7);
    if (trial == 1) s.batch = 3, s.height = s.width = 21, s.channels = 16;  // Two blocks.
    s.rows = s.height + s.top - Between(0, 2), s.cols = s.width + s.left - Between(0, 2);
  }
  const Array x = Random(s.batch * s.image_size());
  const Array g = Random(s.batch * s.output_size());
  const Array w = Random(s.kernel_h * s.span() * s.filters);
  Array y(g.size()), dx(x.size()), dw(w.size());
  for (size_t at = 0; at < y.size(); ++at) {
    Products(s, at, 0, [&](int i, int j) {
      y[at] += x[i] * w[j], dx[i] += g[at] * w[j], dw[j] += g[at] * x[i];
    });
  }
  Array got_y(y.size(), NAN), got_dx(x.size(), NAN), got_dw(w.size(), NAN);
  kernels.conv[0](s, w.data(), g.data(), got_dx.data());
  kernels.conv[1](s, x.data(), g.data(), got_dw.data());
  kernels.conv[2](s, x.data(), w.data(), got_y.data());
  if (winograd) return Near(got_y, y) && Near(got_dx, dx) && Near(got_dw, dw);
  return got_y == y && got_dx == dx && got_dw == dw;
}

bool CheckDepthwise(const twinfuzz::Kernels& kernels) {
  twinfuzz::Shape s = RandomShape();
  s.stride_h = Between(1, 3), s.stride_w = Between(1, 3);
  s.rows = (s.height + s.top - Between(1, s.kernel_h)) / s.stride_h + 1;
  s.cols = (s.width + s.left - Between(1, s.kernel_w)) / s.stride_w + 1;
  s.channels = 1, s.filters = Between(16, 110);
  const twinfuzz::Shape grey = s;  // Each filter sees one channel.
  s.channels = s.filters;
  const Array x = Random(s.batch * s.image_size());
  const Array g = Random(s.batch * s.output_size()), w = Random(s.kernel_h * s.span());
  Array y(g.size()), dx(x.size()), dw(w.size());
  for (size_t at = 0; at < y.size(); ++at) {
    Products(grey, at, 0, [&](int pixel, int j) {
      const int i = pixel * s.channels + at % s.channels;
      y[at] += x[i] * w[j], dx[i] += g[at] * w[j], dw[j] += g[at] * x[i];
    });
  }
  Array got_y(y.size(), NAN), got_dx(x.size(), NAN), got_dw(w.size(), NAN);
  kernels.depthwise(s, 0, w.data(), g.data(), got_dx.data());
  kernels.depthwise(s, 1, x.data(), g.data(), got_dw.data());
  kernels.depthwise(s, 2, x.data(), w.data(), got_y.data());
  return got_y == y && got_dx == dx && got_dw == dw;
}

bool CheckPooled(const twinfuzz::Kernels& kernels, int trial) {
  twinfuzz::Shape s = RandomShape();
  if (trial % 2)  // A first layer, with images in the lanes.
    s.batch = Between(8, 35), s.channels = Between(1, 4), s.filters = Between(1, 8);
  s.stride_h = s.stride_w = 2;
  s.rows = (s.height + s.top + Between(0, s.kernel_h - 1) - s.kernel_h + 1) / 2;
  s.cols = (s.width + s.left + Between(0, s.kernel_w - 1) - s.kernel_w + 1) / 2;
  const int outputs = s.batch * s.output_size();
  const Array x = Random(s.batch * s.image_size()), g = Random(outputs);
  const Array w = Random(s.kernel_h * s.span() * s.filters), bias = Random(s.filters);

  Array y(outputs), picked(outputs), dx(x.size()), dw(w.size());
  std::vector<uint8_t> winners(outputs, twinfuzz::kClosed);
  for (int at = 0; at < outputs; ++at) {
    for (int pixel = 0; pixel < 4; ++pixel) {
      float sum = bias[at % s.filters];
      Products(s, at, pixel, [&](int i, int j) { sum += x[i] * w[j]; });
      if (sum > y[at]) y[at] = sum, winners[at] = pixel;
    }
    if (winners[at] == twinfuzz::kClosed) continue;
    picked[at] = y[at] - bias[at % s.filters];
    Products(s, at, winners[at],
             [&](int i, int j) { dx[i] += g[at] * w[j], dw[j] += g[at] * x[i]; });
  }

  Array got_y(outputs, NAN), got_picked(outputs, NAN);
  Array got_dx(x.size(), NAN), got_dw(w.size(), NAN);
  std::vector<uint8_t> got_winners(outputs, 9);
  s.stride_h = s.stride_w = 1;
  kernels.forward(s, x.data(), w.data(), bias.data(), got_y.data(),
                  got_winners.data());
  kernels.pooled[0](s, w.data(), g.data(), winners.data(), got_dx.data());
  kernels.pooled[1](s, x.data(), g.data(), winners.data(), got_dw.data());
  kernels.pooled[2](s, x.data(), w.data(), winners.data(), got_picked.data());
  return got_y == y && got_winners == winners && got_dx == dx && got_dw == dw &&
         got_picked == picked;
}

}  // namespace

int main() {
  std::vector<twinfuzz::Kernels> builds = twinfuzz::Supported();
  builds.push_back(twinfuzz::wide::kKernels);
  for (const twinfuzz::Kernels& kernels : builds) {
    for (int trial = 0; trial < 120; ++trial) {
      if (!CheckConv(kernels, trial) || !CheckPooled(kernels, trial) ||
          !CheckDepthwise(kernels)) {
        std::printf("%s: wrong in trial %d\n", kernels.name, trial);
        return EXIT_FAILURE;
      }
    }
    std::printf("%s: ok\n", kernels.name);
  }
}
