// The constants that every kernel gets from its plan.
//
// A kernel is compiled anew for each set of constants. Each is declared on a line of its own, with
// a placeholder that cuflash/_cuda/source.py fills in from the plan's `Kernel`:
//
//   constexpr int kTileK = PLANNED;             the plan must give it
//   constexpr bool kPaged = PLANNED_OR(false);  the plan may give it
//   using Element = PLANNED;                    the same for a type
//
// A plan may give only what its kernel, or a header that the kernel includes, declares.
#pragma once

constexpr int kThreads = PLANNED;      // in a block
constexpr int kSharedBytes = PLANNED;  // a block's dynamic shared memory
