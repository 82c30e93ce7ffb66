// How the matmul kernels read a panel: each reader decodes one weight format, and prefetches as it goes.
#pragma once

#include "kernels/panels.h"
#include "kernels/rows.h"

namespace octavo::OCTAVO_ISA {

constexpr int kBlockParts = Int8Dot::narrow ? 1 : 4;  // a narrow dot has no time to spare for their addresses

// Asks for memory a line at a time, at a set pace.
struct Prefetcher {
  const std::byte* next;
  int lines_per_chunk;

  OCTAVO_INLINE void advance() {
    for (int line = 0; line < lines_per_chunk; ++line, next += 64) prefetch(next);
  }
};

// The same for a whole block, in interleaved parts: some cores get more bandwidth from several streams than from one.
// There are `MaxParts` of them, unless that is more than two and the tuning chooses fewer.
template <int MaxParts = kBlockParts>
struct BlockPrefetcher {
  const std::byte* first;
  size_t part_bytes;
  unsigned line;
  int lines_per_chunk;
  unsigned log2_parts = __builtin_ctz(MaxParts);
  Rows out{};  // the tile's results: asked for all at once, they would stall the multipliers
  int out_rows = 0, out_width = 0;

  OCTAVO_INLINE void advance() {
    if (--out_rows >= 0) prefetch_for_write(out[out_rows]), prefetch_for_write(out[out_rows] + out_width - 1);
    const unsigned shift = MaxParts <= 2 ? MaxParts - 1 : log2_parts;
    for (const unsigned end = line + lines_per_chunk; line != end; ++line)
      prefetch_to_l2(first + (line & ((1 << shift) - 1)) * part_bytes + (line >> shift) * 64);
  }
};

// Where a reader of chunks begins.
template <class Ahead = Prefetcher>
struct Run {
  const std::byte* first;
  Ahead prefetcher;
};

template <class Dot, class Ahead = Prefetcher>
struct PlainChunks : Run<Ahead> {
  static constexpr int length = kChunk, unrolled = 4;
  const typename Dot::Stored* from = nullptr;

  OCTAVO_INLINE void open(int chunk) {
    from = reinterpret_cast<const typename Dot::Stored*>(this->first) + size_t(chunk) * kChunk * kTileWidth;
    this->prefetcher.advance();
  }
  OCTAVO_INLINE I32 lanes(int step, int vector) const {
    return Dot::load_lanes(from + (2 * step + vector) * kLanes * Dot::depth);
  }
  static OCTAVO_INLINE I32 start(const void* words) { return splat(load<int32_t>(words)); }
  template <class Narrow>
  static OCTAVO_INLINE I32 widen(I32 halves, int /*vector*/, const void* /*words*/) {
    return whole_sums<Narrow>(halves);
  }
};

// Gives 4-bit weights as the 8-bit ones they stand for. The sums run on two bytes at a time: whatever a negative base
// borrows from the next byte is paid back, because every result fits.
struct CodedChunks : Run<> {
  static constexpr int length = kChunk, unrolled = 8;
  const std::byte* codes = nullptr;
  U16 steps[2] = {}, bases[2] = {};

  OCTAVO_INLINE void open(int chunk) {
    const unsigned place = unsigned(chunk) % kGridChunks;
    const std::byte* set = first + unsigned(chunk) / kGridChunks * (1 + kGridChunks * kCodePairs) * kPairBytes;
    codes = set + (1 + place * kCodePairs) * kPairBytes;
    OCTAVO_UNROLL
    for (int vector = 0; vector < 2; ++vector) {
      const U32 byte = load<U32>(set + vector * sizeof(U32)) >> 8 * place & 0xff;
      const U16 twice = U16(byte | byte << 16);
      steps[vector] = grid_step(twice);
      bases[vector] = grid_base(twice);
    }
    prefetcher.advance();
  }
  OCTAVO_INLINE U16 code(int step, int vector) const {
    const U16 both = load<U16>(codes + step / 2 * kPairBytes + vector * sizeof(U16));
    return (step % 2 ? both >> 4 : both) & 0x0f0f;
  }
  OCTAVO_INLINE I32 lanes(int step, int vector) const {
    return I32(code(step, vector) * steps[vector] + bases[vector] * 0x0101);
  }
};

// A narrow dot multiplies the codes themselves, and applies their step and base as it widens. The sums are the same.
struct BareCodeChunks : CodedChunks {
  OCTAVO_INLINE I32 lanes(int step, int vector) const { return I32(code(step, vector)); }
  static OCTAVO_INLINE I32 start(const void* /*words*/) { return I32{}; }
  template <class Narrow>
  OCTAVO_INLINE I32 widen(I32 halves, int vector, const int8_t* words) const {
    return Narrow::widen(halves, I32(steps[vector])) +
           Narrow::widen(splat(load<int32_t>(words + 4)), I32(bases[vector] - 128));
  }
};

// Gives e4m3 weights as floats, scaled.
struct FloatCodeChunks : Run<> {
  static constexpr int length = kChunk, unrolled = 4;
  const std::byte *words = nullptr, *codes = nullptr;

  OCTAVO_INLINE void open(int chunk) {
    words = first + unsigned(chunk) / kGridChunks * (1 + kGridChunks * kChunk / 4) * kPairBytes;
    codes = words + (1 + unsigned(chunk) % kGridChunks * kChunk / 4) * kPairBytes;
    prefetcher.advance();
  }
  OCTAVO_INLINE I32 lanes(unsigned step, int vector) const {
    const U32 four = load<U32>(codes + step / 4 * kPairBytes + vector * sizeof(U32));
    return I32(widen_e4m3(four << (24 - step % 4 * 8)) * load(words + vector * sizeof(F32)));
  }
};

template <class Dot, class Coded>
void expand(Coded coded, int chunks, I32* out) {
  for (int chunk = 0; chunk < chunks; ++chunk) {
    coded.open(chunk);
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kChunk / Dot::depth; ++i) *out++ = coded.lanes(i / 2, i % 2);
  }
}

}  // namespace octavo::OCTAVO_ISA
