// wgmma. A product is computed only when a thread waits for it and no other thread can run.
//
// Its registers must be left alone until then. An operand that is not ready spoils the result,
// which is an error only if the result is read: to avoid a branch, a kernel may multiply a stage
// that holds nothing yet and drop the product. Operands that are there are guarded by releases.h.
#pragma once
#include <deque>
#include <tuple>

#include "ptx/sm90.cuh"
#include "runtime/mma.h"

namespace emulator {

struct Race {
  const char* what = nullptr;  // null if there was none
  u32 address = 0;
  int writer = 0;

  void note(const char* problem, u32 at) {
    if (!what) *this = {problem, at, chunk_at(at).writer};
  }
};

// An operand in shared memory, as its descriptor lays it out. A "row" runs along K.
struct Operand {
  u32 start, leading, stride, swizzle_bytes;
  bool transposed;

  Operand(u64 descriptor, bool transposed, int rank)
      : start(((descriptor & 0x3fff) << 4) + rank * kRankStride),
        leading((descriptor >> 16 & 0x3fff) << 4),
        stride((descriptor >> 32 & 0x3fff) << 4),
        swizzle_bytes(256 >> (descriptor >> 62)),
        transposed(transposed) {
    if (swizzle_bytes == 256 || descriptor & 0x3fffc000c000c000)
      fail("descriptor %#llx has no swizzle, a base offset or stray bits", descriptor);
  }

  // Calls visit(address, row, k) for the 16-byte chunks that hold rows [first, last). k counts
  // pairs of bytes.
  template <class Visit>
  void for_chunks(u32 first, u32 last, Visit visit) const {
    const u32 width = swizzle_bytes;
    for (u32 row = first; row < last; row += transposed ? 8 : 1)
      for (u32 k = 0; k < 16; k += transposed ? 1 : 8) {
        const u32 offset = transposed ? 2 * row / width * leading + 2 * row % width +
                                            k / 8 * stride + k % 8 * width
                                      : row / 8 * stride + row % 8 * width + 2 * k;
        visit(swizzle(start + offset, width), row, k);
      }
  }

  // An ordinary write is visible once its thread, or the one that issues the product, has fenced.
  // `note` is given the entry in `last_reads` of each chunk that holds something.
  template <class Note>
  void start_reading(u32 first, u32 last, Race& race, Note note) const {
    auto& reads = last_reads[self->id % block_threads / 128];
    reads.resize(chunks.size());
    const u32 own_start = kSharedBase + own_rank() * kRankStride;
    for_chunks(first, last, [&](u32 address, u32, u32) {
      if (address - own_start >= shared_bytes)
        fail("wgmma reads shared%+d: out of bounds", address - kSharedBase);
      const Chunk& chunk = chunk_at(address);
      if (chunk.incoming)
        race.note("was still copying to", address);
      else if (chunk.written_at)
        note(reads[(address - kSharedBase) / 16]);
      if (!chunk.from_tma &&
          chunk.written_at > std::max(fenced_at[chunk.writer], fenced_at[self->id]))
        race.note("wrote with no fence_async_proxy since", address);
    });
  }

  // Calls store(row, k, value) for each element.
  template <class T, class Store>
  void read(u32 first, u32 last, u64 issued_at, Race& race, Store store) const {
    for_chunks(first, last, [&](u32 address, u32 row, u32 k) {
      if (chunk_at(address).written_at > issued_at)
        race.note("overwrote while it was in flight", address);
      constexpr int kCount = 16 / sizeof(T);
      using Bits = std::conditional_t<sizeof(T) == 1, u8, u16>;
      const Bits* elements = reinterpret_cast<const Bits*>(shared_window + address);
      float values[kCount];
      for (int i = 0; i < kCount; ++i) values[i] = widen(T{}, elements[i]);
      for (int i = 0; i < kCount; ++i)
        transposed ? store(row + i, k, values[i]) : store(row, k * kCount / 8 + i, values[i]);
    });
  }
};

struct Product {
  WgmmaForm form;
  u64 issued_at;
  int rank;
  u64 warp_issued_at[4] = {};  // each warp has its own rows of A
  int issuers = 0;
  Race race;
  float* d[128];  // with s8, these hold ints
  u32 a[128][4];
};

struct Warpgroup {
  std::deque<Product> queue;
  u64 finished = 0, wanted = 0;  // counts of products
};

// A thread's own view: until it has waited, even a finished product holds its registers.
struct Issuer {
  struct Accumulator {
    u64 start, bytes;
    u64 held_until;  // a count of products; 0 once it is kept only for its race
    Race race;
  };

  struct Fragment {
    u64 start, end, held_until;
  };

  u64 issued = 0;
  std::vector<u64> commits;  // `issued` at each commit that it has not waited for
  std::vector<Accumulator> accumulators;
  std::vector<Fragment> fragments;  // of A
};

Warpgroup warpgroups[kMaxThreads / 128];
Issuer issuers[kMaxThreads];

void reset_wgmma() {
  for (Warpgroup& group : warpgroups) group = {};
  std::fill_n(issuers, thread_count, Issuer{});
}

inline void check_registers(u64 address, u64 bytes, Access access) {
  if (access == kWrite)
    for (const auto& held : issuers[self->id].fragments)
      if (address < held.end && held.start < address + bytes)
        fail("overwrites the registers of A of a wgmma that is still in flight");
  auto& accumulators = issuers[self->id].accumulators;
  for (auto held = accumulators.begin(); held != accumulators.end();) {
    if (address >= held->start + held->bytes || held->start >= address + bytes) {
      ++held;
      continue;
    }
    if (held->held_until)
      fail("%s an accumulator of a wgmma that is still in flight", verb(access));
    if (access == kRead)
      fail("uses the result of a wgmma that read shared+%u, which thread %d %s",
           held->race.address - kSharedBase, held->race.writer, held->race.what);
    held = accumulators.erase(held);
  }
}

void hold_accumulator(Issuer& issuer, u64 start, u64 bytes) {
  for (auto& held : issuer.accumulators)
    if (held.start == start && held.bytes == bytes) {
      held.held_until = issuer.issued;
      return;
    }
  check_registers(start, bytes, kWrite);  // only products of one shape may chain
  issuer.accumulators.push_back({start, bytes, issuer.issued});
}

// The registers of one commit group mostly follow each other, and are then held as one range.
void hold_fragment(Issuer& issuer, u64 start) {
  auto& held = issuer.fragments;
  const u64 committed = issuer.commits.empty() ? 0 : issuer.commits.back();
  if (held.empty() || held.back().end != start || held.back().held_until <= committed)
    held.push_back({start});
  held.back().end = start + 16;
  held.back().held_until = issuer.issued;
}

auto fields(const WgmmaForm& f) {
  return std::tie(f.a, f.b, f.n, f.type, f.a_in_registers, f.transposed_a, f.transposed_b,
                  f.accumulate);
}

void wgmma(WgmmaForm form, void* d, const u32* a) {
  Warpgroup& group = warpgroups[self->id / 128];
  Issuer& issuer = issuers[self->id];
  const u64 place = issuer.issued++ - group.finished;
  const int member = self->id % 128, warp = member / 32;
  if (place == group.queue.size()) {
    group.queue.push_back({form, now++, own_rank()});
    Operand(form.b, form.transposed_b, own_rank())
        .start_reading(0, form.n, group.queue.back().race,
                       [&](FourWarps& reads) { reads = FourWarps{} + int(issuer.issued); });
  }
  Product& product = group.queue[place];
  if (fields(form) != fields(product.form))
    fail("its wgmma differs from that of the rest of its warpgroup");
  if (form.a_in_registers) {
    memcpy(product.a[member], a, 16);
    hold_fragment(issuer, u64(a));
  } else if (!product.warp_issued_at[warp]) {
    product.warp_issued_at[warp] = now++;
    Operand(form.a, form.transposed_a, own_rank())
        .start_reading(16 * warp, 16 * warp + 16, product.race,
                       [&](FourWarps& reads) { reads[warp] = issuer.issued; });
  }
  product.d[member] = static_cast<float*>(d);
  ++product.issuers;
  hold_accumulator(issuer, u64(d), form.n / 2 * sizeof(float));
}

void wgmma_wait(int pending) {
  Warpgroup& group = warpgroups[self->id / 128];
  auto& [issued, commits, accumulators, fragments] = issuers[self->id];
  if (int(commits.size()) <= pending) return;
  const u64 needed = commits.end()[-1 - pending];
  commits.erase(commits.begin(), commits.end() - pending);
  group.wanted = std::max(group.wanted, needed);
  wait_until({"a wgmma that part of their warpgroup has not issued"},
             [&] { return group.finished >= needed; });
  products_waited[self->id] = needed;
  std::erase_if(fragments, [&](const auto& held) { return held.held_until <= needed; });
  for (auto& held : accumulators)
    if (held.held_until <= needed) held.held_until = 0;
  std::erase_if(accumulators, [](const auto& held) { return !held.held_until && !held.race.what; });
}

// The power of two in x, which is at least `lowest` unless x is 0.
inline float power_in(float x, float lowest) {
  const float power = __uint_as_float(__float_as_uint(x) & 0x7f800000);
  return x == 0 ? 0 : std::max(power, lowest);
}

// One row of an FP8 product. Each term and the sum so far are cut off, towards zero, 13 bits below
// the largest of their exponents, and the result keeps 13 bits of mantissa. A term's exponent is
// the sum of its factors'.
void add_truncated(float* sums, const float* a, const float (*b)[256], int columns) {
  float top[256], scale[256], poison[256];
  int total[256];
  for (int n = 0; n < columns; ++n) top[n] = std::max(power_in(sums[n], 0), 0x1p-100f);
  for (int k = 0; k < 32; ++k)
    for (int n = 0; n < columns; ++n)
      top[n] = std::max(top[n], power_in(a[k], 0x1p-6f) * power_in(b[k][n], 0x1p-6f));
  for (int n = 0; n < columns; ++n)
    scale[n] = 0x1p13f / top[n], total[n] = int(sums[n] * scale[n]), poison[n] = 0 * sums[n];
  for (int k = 0; k < 32; ++k)
    for (int n = 0; n < columns; ++n)
      total[n] += int(a[k] * b[k][n] * scale[n]), poison[n] += 0 * a[k] * b[k][n];
  for (int n = 0; n < columns; ++n)
    sums[n] = __uint_as_float(__float_as_uint(total[n] / scale[n]) & ~0x3ffu) + poison[n];
}

// Adds a x b to the accumulators of a product of bytes.
template <class T>
void add_bytes(Product& product, const float (*a)[32], const float (*b)[256]) {
  const int columns = product.form.n;
  for (int row = 0; row < 64; ++row) {
    const auto at = [&](int n) -> float& {
      return product
          .d[row / 16 * 32 + row % 8 * 4 + n % 8 / 2][n / 8 * 4 + row % 16 / 8 * 2 + n % 2];
    };
    float sums[256] = {};
    if constexpr (std::is_same_v<T, s8>) {
      for (int k = 0; k < 32; ++k)
        for (int n = 0; n < columns; ++n) sums[n] += a[row][k] * b[k][n];  // exact in a float
      for (int n = 0; n < columns; ++n)
        at(n) = __int_as_float(product.form.accumulate * __float_as_int(at(n)) + int(sums[n]));
    } else {
      for (int n = 0; n < columns * product.form.accumulate; ++n) sums[n] = at(n);
      add_truncated(sums, a[row], b, columns);
      for (int n = 0; n < columns; ++n) at(n) = sums[n];
    }
  }
}

template <class T>
void compute(Product& product) {
  const WgmmaForm& form = product.form;
  float a[64][32 / sizeof(T)], b[32 / sizeof(T)][256];
  if (form.a_in_registers)
    for (int i = 0; i < 128; ++i) unpack_a<T>(i % 32, product.a[i], a + i / 32 * 16);
  else
    for (int warp = 0; warp < 4; ++warp)
      Operand(form.a, form.transposed_a, product.rank)
          .read<T>(16 * warp, 16 * warp + 16, product.warp_issued_at[warp], product.race,
                   [&](int m, int k, float x) { a[m][k] = x; });
  Operand(form.b, form.transposed_b, product.rank)
      .read<T>(0, form.n, product.issued_at, product.race,
               [&](int n, int k, float x) { b[k][n] = x; });
  if constexpr (sizeof(T) == 1) return add_bytes<T>(product, a, b);
  for (int quad = 0; quad < 32; ++quad)
    for (int column = 0; column < form.n; column += 8) {
      float* d[4];
      for (int i = 0; i < 4; ++i) d[i] = product.d[4 * quad + i] + column / 2;
      if (!form.accumulate)
        for (float* registers : d) memset(registers, 0, 16);
      add_products(d, a + quad / 8 * 16 + quad % 8, b, column);
    }
}

void pass_on_race(const Product& product, Issuer* members) {
  for (int i = 0; i < 128; ++i)
    for (auto& held : members[i].accumulators)
      if (held.start == u64(product.d[i]) && !(product.form.accumulate && held.race.what))
        held.race = product.race;
}

// Computes what one warpgroup is waiting for, if any is.
bool finish_products() {
  for (int i = 0; i < thread_count / 128; ++i) {
    const int index = in_turn(i, thread_count / 128);
    Warpgroup& group = warpgroups[index];
    const u64 before = group.finished;
    for (; group.finished < group.wanted && group.queue.front().issuers == 128; ++group.finished) {
      Product& product = group.queue.front();
      constexpr void (*kByType[])(Product&) = {compute<f16>, compute<bf16>, compute<e4m3>,
                                               compute<s8>};
      kByType[int(product.form.type)](product);
      pass_on_race(product, issuers + 128 * index);
      group.queue.pop_front();
    }
    if (group.finished > before) return true;
  }
  return false;
}

}  // namespace emulator

void wgmma_commit() {
  emulator::Issuer& issuer = emulator::issuers[emulator::self->id];
  issuer.commits.push_back(issuer.issued);
}
