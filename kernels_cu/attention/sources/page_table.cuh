// Where the rows of a cache lie: straight in their example's array, or with kPaged in the page of a
// pool that the page table names.
#pragma once
#include "attention/common/work.cuh"

constexpr bool kPaged = PLANNED_OR(false);  // whether there is a page table

struct PageTable {
  Array ids;  // (pages), or with kPackedPages (sequence, pages)
  int page_size, pool_pages;
  u32 reciprocal, shift;  // 2^shift / page_size, rounded up. It divides any key exactly

  DEVICE u32 page_of(u32 key) const { return u64(key) * reciprocal >> shift; }
  DEVICE u32 row_of(u32 key) const { return key - page_of(key) * page_size; }

  // The ids of a work's sequence.
  DEVICE const u8* line(const Problem& problem, const Work& work) const {
    return ids.data + problem.batch_offset(work.example, ids.batch) +
           (kPackedPages ? work.sequence * ids.strides[0] : 0);
  }

  DEVICE int id(const u8* line, u32 key) const {
    return *reinterpret_cast<const int*>(line + page_of(key) * ids.strides[kPackedPages]);
  }

  // So that no id leads outside the pool. Do it late, for it waits for the table.
  DEVICE int clamped(int id) const { return clamp(id, 0, pool_pages - 1); }
};

struct Cache {
  Tensor rows;
  i64 page;  // the stride between the pool's pages, in bytes

  // Of the work's key head.
  DEVICE const u8* start(const Problem& problem, const Work& work) const {
    return rows.at<u8>(problem, work.example, u32(work.head) / problem.group, 0);
  }
};
