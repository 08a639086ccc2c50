// Moves rows in 16-byte vectors, wherever they start and end.
#pragma once
#include "tile/numbers.cuh"

constexpr int kVectorBytes = 16;

template <class T>
DEVICE float element(const uint4& vector, int i) {
  const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
  if constexpr (kSameType<T, float>)
    return __uint_as_float(words[i]);
  else
    return i % 2 ? unpack_pair(T(), words[i / 2]).y : unpack_pair(T(), words[i / 2]).x;
}

template <class T>
DEVICE uint4 pack_vector(const float (&values)[kVectorBytes / sizeof(T)]) {
  u32 words[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    if constexpr (kSameType<T, float>)
      words[i] = __float_as_uint(values[i]);
    else
      words[i] = pack_pair(T(), values[2 * i], values[2 * i + 1]);
  }
  return {words[0], words[1], words[2], words[3]};
}

DEVICE int misalignment(const void* address) { return u64(address) % kVectorBytes; }

// The vector that starts `shift` bytes into `low` and runs on into `high`.
DEVICE uint4 realign(uint4 low, uint4 high, int shift) {
  u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  UNROLL for (int i = 0; i < 6; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
  UNROLL for (int i = 0; i < 5; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
  UNROLL for (int i = 0; i < 4; ++i) {
    words[i] = __byte_perm(words[i], words[i + 1], 0x3210 + 0x1111 * (shift & 3));
  }
  return {words[0], words[1], words[2], words[3]};
}

// The caches evict a vector first after its last use.
enum Reuse { kReused, kLastUse };

template <Reuse kReuse>
DEVICE uint4 load_vector(const u8* address) {
  const uint4* vector = reinterpret_cast<const uint4*>(address);
  return kReuse == kLastUse ? __ldcs(vector) : *vector;
}

template <Reuse kReuse>
DEVICE void store_vector(u8* address, uint4 vector) {
  if constexpr (kReuse == kLastUse)
    __stcs(reinterpret_cast<uint4*>(address), vector);
  else
    *reinterpret_cast<uint4*>(address) = vector;
}

// A row in global memory. Word is an unsigned integer as wide as its elements. kAligned promises
// that the row is made of whole aligned vectors, and that `first` starts one.
template <class Word>
struct Row {
  static constexpr int kWordBytes = sizeof(Word), kRun = kVectorBytes / kWordBytes;
  u8* start;
  i64 step, columns;

  // How many elements lie between the last vector boundary and a contiguous row's start.
  DEVICE int skew() const { return step == kWordBytes ? misalignment(start) / kWordBytes : 0; }

  // The kRun elements from `first` on, with `fill` for those outside the row.
  template <bool kAligned = false, Reuse kReuse = kReused>
  DEVICE uint4 load(i64 first, Word fill) const {
    if constexpr (kAligned) {
      const u32 word = fill * (~0u / Word(~0u));
      return first < columns ? load_vector<kReuse>(start + first * kWordBytes)
                             : uint4{word, word, word, word};
    }
    const u8* address = start + first * step;
    const int shift = misalignment(address);
    if (holds_vectors(first - shift / kWordBytes, shift ? 2 : 1)) {
      const auto vector = [&](int i) {
        return load_vector<kReuse>(address - shift + i * kVectorBytes);
      };
      return shift ? realign(vector(0), vector(1), shift) : vector(0);
    }
    u32 words[4] = {};
    UNROLL for (int i = 0; i < kRun; ++i) {
      const u32 word = holds(first + i) ? *reinterpret_cast<const Word*>(address + i * step) : fill;
      words[i * kWordBytes / 4] |= word << i * kWordBytes % 4 * 8;
    }
    return {words[0], words[1], words[2], words[3]};
  }

  // Writes those of the kRun elements from `first` on that are inside the row.
  template <bool kAligned = false, Reuse kReuse = kReused>
  DEVICE void store(i64 first, uint4 vector) const {
    if constexpr (kAligned) {
      if (first < columns) store_vector<kReuse>(start + first * kWordBytes, vector);
      return;
    }
    u8* address = start + first * step;
    if (holds_vectors(first, 1) && !misalignment(address)) {
      store_vector<kReuse>(address, vector);
      return;
    }
    const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
    UNROLL for (int i = 0; i < kRun; ++i) {
      if (holds(first + i))
        *reinterpret_cast<Word*>(address + i * step) =
            words[i * kWordBytes / 4] >> i * kWordBytes % 4 * 8;
    }
  }

 private:
  DEVICE bool holds(i64 column) const { return u64(column) < u64(columns); }

  DEVICE bool holds_vectors(i64 first, int count) const {
    return step == kWordBytes && first >= 0 && first + count * kRun <= columns;
  }
};
