// Runs one launch, cluster after cluster, in a process of its own. The kernel is linked in.
//
// Arguments: SECONDS BLOCKS THREADS SHARED_BYTES CLUSTER FILE ADDRESS BYTES [BUFFER ADDRESS]...
// The file holds BYTES of global memory, to be mapped at ADDRESS, and then their permissions.
// The kernel's Params come on stdin.
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>

#include "runtime/clusters.h"
#include "runtime/copies.h"
#include "runtime/hooks.h"
#include "runtime/warps.h"
#include "runtime/wgmma.h"

namespace emulator {

// Runs a warp as far ahead of the others as it can go, which exposes missing barriers.
bool run_warp(int warp) {
  for (bool ran = false;; ran = true) {
    int resumed = 0;
    for (int turn = 0; turn < 32; ++turn) {
      Thread& thread = threads[32 * warp + in_turn(turn, 32)];
      if (!thread.live || (thread.ready && !thread.ready(thread.condition))) continue;
      resume(thread);
      ++resumed;
      if (!thread.live) retire(thread);
    }
    if (!resumed) return ran;
  }
}

void run_cluster() {
  reset_shared();
  reset_warps();
  reset_copies();
  reset_wgmma();
  reset_releases();
  cluster_signal = {};
  for (live_threads = 0; live_threads < thread_count; ++live_threads)
    threads[live_threads].live = true;
  while (live_threads) {
    bool ran = false;
    for (int turn = 0; turn < thread_count / 32; ++turn)
      ran |= run_warp(in_turn(turn, thread_count / 32));
    if (!ran && !finish_products() && !finish_bulk_copy()) report_deadlock();
  }
  if (!bulk_copies.empty()) fail("ends with a TMA or bulk load that nothing waited for");
  for (const Warpgroup& group : warpgroups)
    if (!group.queue.empty()) fail("ends with a wgmma that nothing waited for");
}

void map_global_memory(int file) {
  void* start = reinterpret_cast<void*>(global_start);
  void* data = mmap(start, global_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  void* rest = mmap(nullptr, global_bytes, PROT_READ, MAP_SHARED, file, global_bytes);
  if (data != start || rest == MAP_FAILED) fail("global memory cannot be mapped at %p", start);
  permissions = static_cast<const u8*>(rest);
}

void read_params() {
  alignas(64) static u8 bytes[4096];
  const u64 size = fread(bytes, 1, sizeof bytes, stdin);
  if (size != params_bytes) fail("Params has %llu bytes, and %llu were packed", params_bytes, size);
  params = bytes;
}

void report_signals(int seconds) {
  signal(SIGVTALRM, [](int) { fail("is still running at the time limit"); });
  for (int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL})
    signal(number, [](int number) { fail("%s", strsignal(number)); });
  const itimerval limit{.it_value = {.tv_sec = seconds}};
  setitimer(ITIMER_VIRTUAL, &limit, nullptr);
}

}  // namespace emulator

int main(int, char** arguments) {
  using namespace emulator;
  const auto number = [&] { return strtoull(*++arguments, nullptr, 10); };
  report_signals(number());
  block_count = number();
  block_threads = number();
  shared_bytes = number();
  cluster_size = number();
  thread_count = cluster_size * block_threads;
  const int file = number();
  global_start = number();
  global_bytes = number();
  while (const char* name = *++arguments) buffers.push_back({name, number()});
  map_global_memory(file);
  read_params();
  for (int id = 0; id < thread_count; ++id) create_fibre(id);
  for (block = 0; block < block_count; block += cluster_size) run_cluster();
  _exit(0);
}
