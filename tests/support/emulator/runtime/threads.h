// A cluster's threads as fibres, which run one at a time and give way only where they wait.
#pragma once
#include <execinfo.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "ptx/base.cuh"

namespace emulator {

constexpr int kMaxThreads = 4096;  // in a cluster, which is most often one block
constexpr u64 kStackBytes = 128 << 10;
constexpr u64 kPoisonedStackBytes = 8 << 10;

// Why a thread waits. `what` is a format for the two numbers.
struct Reason {
  const char* what;
  int first = 0, second = 0;
};

struct Thread {
  int id;
  u8* stack;
  void* context[5];
  bool live;
  Reason reason;
  bool (*ready)(const void* condition);  // null unless it waits
  const void* condition;
};

Thread threads[kMaxThreads];
Thread* self;                    // the one that runs
int thread_count, live_threads;  // of the cluster, whose threads are numbered block by block
int block;                       // the cluster's first
int block_threads, block_count, cluster_size;
const void* params;
void* scheduler_context[5];
bool deadlocked;

int own_rank() { return self->id / block_threads; }

// Odd clusters favour their last warps and lanes, so that neither order can be relied on.
int in_turn(int turn, int count) { return block / cluster_size % 2 ? count - 1 - turn : turn; }

// ---- Failure: a message on stderr, in which Python turns "@ address..." into source lines.

void print_call_stack() {
  void* frames[32];
  const int depth = backtrace(frames, 32);
  fputs(" @", stderr);
  for (int i = 0; i < depth; ++i) fprintf(stderr, " %p", static_cast<u8*>(frames[i]) - 1);
  fputs("\n", stderr);
}

[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void fail(const char* format, ...) {
  fprintf(stderr, "block %d", self ? block + own_rank() : block);
  if (self) fprintf(stderr, ", thread %d", self->id % block_threads);
  fputs(": ", stderr);
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  print_call_stack();
  _exit(1);
}

// ---- Switching. swapcontext would make a system call each time.

[[noreturn, gnu::noipa]] void jump(void** context) { __builtin_longjmp(context, 1); }

[[gnu::noipa]] void switch_context(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void resume(Thread& thread) {
  self = &thread;
  switch_context(scheduler_context, thread.context);
  self = nullptr;
}

template <class Condition>
void wait_until(Reason reason, const Condition& condition) {
  if (condition()) return;
  self->reason = reason;
  self->condition = &condition;
  self->ready = [](const void* erased) -> bool {
    return (*static_cast<const Condition*>(erased))();
  };
  switch_context(self->context, scheduler_context);
  while (deadlocked) {
    print_call_stack();
    switch_context(self->context, scheduler_context);
  }
  self->ready = nullptr;
}

// A fibre serves the same thread index in one block after another.
void fibre_main() {
  for (;;) {
    switch_context(self->context, scheduler_context);
    enter_kernel(params);
    self->live = false;
  }
}

[[gnu::noipa]] void create_fibre(int id) {
  self = &threads[id];
  self->id = id;
  self->stack = static_cast<u8*>(malloc(kStackBytes));
  const u64 bytes = kStackBytes - id % 64 * 64;  // staggered, to spread over the cache's sets
  memset(self->stack + bytes - kPoisonedStackBytes, 0xff, kPoisonedStackBytes);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = self->stack, .ss_size = bytes};
  makecontext(&start, fibre_main, 0);
  if (!__builtin_setjmp(scheduler_context)) setcontext(&start);
  self = nullptr;
}

// "0-127, 256" for those ids.
std::string list_ranges(const std::vector<int>& ids) {
  std::string text;
  for (size_t first = 0, last = 0; first < ids.size(); first = ++last) {
    while (last + 1 < ids.size() && ids[last + 1] == ids[last] + 1) ++last;
    text += (first ? ", " : "") + std::to_string(ids[first]);
    if (last > first) text += "-" + std::to_string(ids[last]);
  }
  return text;
}

[[noreturn]] void report_deadlock() {
  std::map<std::string, std::vector<int>> waiters;
  for (int id = 0; id < thread_count; ++id) {
    const Reason& reason = threads[id].reason;
    if (!threads[id].live) continue;
    char text[200];
    snprintf(text, sizeof text, reason.what, reason.first, reason.second);
    waiters[text].push_back(id);
  }
  deadlocked = true;
  fprintf(stderr, "block %d: deadlock, with %d threads gone\n", block, thread_count - live_threads);
  for (const auto& [what, ids] : waiters) {
    fprintf(stderr, "  threads %s wait for %s", list_ranges(ids).c_str(), what.c_str());
    resume(threads[ids[0]]);
  }
  _exit(1);
}

Index thread_index() { return {u32(self->id % block_threads)}; }
Index block_index() { return {u32(block + own_rank())}; }
Index grid_size() { return {u32(block_count)}; }

}  // namespace emulator

bool wait_for_count_unless(const int& count, int wanted, const volatile int& stop) {
  emulator::wait_until({"a count of %d", wanted}, [&] { return stop || count >= wanted; });
  return !stop;
}
