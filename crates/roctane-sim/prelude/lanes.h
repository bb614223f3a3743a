// The lane's side of the scheduler: how a kernel is entered, and how a lane gives way to the next.
//
// Each lane is a fiber. The live lanes of a wave form a chain that ends at the scheduler (src/execute/workgroup.rs).
// One pass along the chain takes every lane to its next barrier, wave operation or exit.
// The structs mirror src/execute/abi.rs.

#define SIM_INLINE static inline __attribute__((always_inline))
#define SIM_EXPORT __attribute__((visibility("default"), used))
#ifdef __clang__
#define SIM_OPAQUE __attribute__((noinline))
#else
#define SIM_OPAQUE __attribute__((noipa))
#endif

namespace __sim {

typedef unsigned int u32;
typedef unsigned long long u64;

struct Index { u32 x, y, z; };
struct Context { void *pc, *sp, *fp; };
struct Group;

struct Lane {
  Context context;
  Lane* next;
  Group* group;
  void* stack;
  Index thread;
  u32 in_wave;
};

enum Kind : u32 { BARRIER = 1, SHUFFLE = 2, MATRIX = 3 };
enum Verdict : u32 { DONE = 0, PARTIAL_WAVE = 1, HALVES_DIFFER = 2 };
typedef Verdict (*WaveOp)(Group*);

// Only one wave runs at a time, so one set of operand buffers serves the workgroup.
struct alignas(64) Group {
  u32 a[256], b[256];
  float d[256];
  u64 offered[64], exchanged[64];
  Lane scheduler;
  Lane* current;
  const char* arguments;
  WaveOp op;
  u64 live, exited;
  u32 site, other_site;
  Index block, block_size, grid_size;
  u32 wave_size, foreign_layout;
};

extern "C" {
// It shares this module's thread-local block with the kernels' LDS, which is how the scheduler finds that.
__attribute__((used)) thread_local Group* __sim_group;
}

// Constant for as long as a kernel's frame lives, so the compiler may call it once and keep the answer.
SIM_OPAQUE __attribute__((const)) static Lane* lane() { return __sim_group->current; }

// Every register is declared lost, so the compiler saves just those in use. A jump, unlike a return into another
// stack, is predicted correctly.
SIM_INLINE void transfer(Context* from, Context* to) {
#if defined(__x86_64__)
  asm volatile(
      "leaq 1f(%%rip), %%rax\n movq %%rax, (%0)\n movq %%rsp, 8(%0)\n movq %%rbp, 16(%0)\n"
      "movq 8(%1), %%rsp\n movq 16(%1), %%rbp\n jmpq *(%1)\n1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
#ifdef __AVX512F__
        "xmm16", "xmm17", "xmm18", "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26", "xmm27",
        "xmm28", "xmm29", "xmm30", "xmm31", "k0", "k1", "k2", "k3", "k4", "k5", "k6", "k7",
#endif
#ifdef __APX_F__
        "r16", "r17", "r18", "r19", "r20", "r21", "r22", "r23", "r24", "r25", "r26", "r27", "r28", "r29", "r30", "r31",
#endif
        "cc", "memory");
#elif defined(__aarch64__)
  register Context* x0 asm("x0") = from;
  register Context* x1 asm("x1") = to;
  asm volatile(
      "adr x2, 1f\n mov x3, sp\n stp x2, x3, [%0]\n str x29, [%0, 16]\n"
      "ldp x2, x3, [%1]\n ldr x29, [%1, 16]\n mov sp, x3\n br x2\n1:"
      : "+r"(x0), "+r"(x1)
      :
      : "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15", "x16", "x17", "x18",
        "x19", "x20", "x21", "x22", "x23", "x24", "x25", "x26", "x27", "x28", "x30", "v0", "v1", "v2", "v3", "v4", "v5",
        "v6", "v7", "v8", "v9", "v10", "v11", "v12", "v13", "v14", "v15", "v16", "v17", "v18", "v19", "v20", "v21",
        "v22", "v23", "v24", "v25", "v26", "v27", "v28", "v29", "v30", "v31",
#ifdef __ARM_FEATURE_SVE
        "p0", "p1", "p2", "p3", "p4", "p5", "p6", "p7", "p8", "p9", "p10", "p11", "p12", "p13", "p14", "p15",
#endif
        "cc", "memory");
#else
#error "the simulator runs kernels on x86-64 and AArch64 only"
#endif
}

// Waits for the rest of the wave. A site is a source line and not an address, because optimisers duplicate code.
SIM_INLINE void meet(Lane* me, Kind kind, u32 line, WaveOp op) {
  Group* group = me->group;
  const u32 site = line << 2 | kind;
  if (group->site != site) {
    group->other_site = group->site;
    group->site = site;
    group->op = op;
  }
  group->current = me->next;
  transfer(&me->context, &me->next->context);
}

template <class... Parameters>
struct Layout {
  u32 offsets[sizeof...(Parameters) + 1] = {}, sizes[sizeof...(Parameters) + 1] = {sizeof(Parameters)...};
  constexpr Layout() {
    const u32 alignments[] = {alignof(Parameters)..., 1};
    for (u32 i = 1; i < sizeof...(Parameters); i++)
      offsets[i] = (offsets[i - 1] + sizes[i - 1] + alignments[i] - 1) / alignments[i] * alignments[i];
  }
};

struct Kernel {
  void (*start)();
  const u32 *offsets, *sizes;
  u32 parameters, max_threads;
};

template <auto kernel>
struct Entry;

template <class... Parameters, void (*kernel)(Parameters...)>
struct Entry<kernel> {
  static constexpr Layout<Parameters...> layout{};

  template <class... Taken>
  SIM_INLINE void call(const char* arguments, const Taken&... taken) {
    constexpr u32 i = sizeof...(Taken);
    if constexpr (i == sizeof...(Parameters)) kernel(taken...);
    else call(arguments, taken..., Slot{arguments + layout.offsets[i]});
  }

  // Becomes whichever parameter it is passed as.
  struct Slot {
    const char* bytes;
    template <class T>
    operator T() const { return *reinterpret_cast<const T*>(bytes); }
  };

  // A lane that ends hands its stack to a successor that has not begun, so a kernel that never waits is a plain loop.
  static void start() {
    Group* group = __sim_group;
    for (Lane* me = group->current;; me = me->next) {
      call(group->arguments);
      group->exited |= 1ull << me->in_wave;
      me->context.pc = reinterpret_cast<void*>(start);
      me->context.sp = me->stack;
      group->current = me->next;
      if (me->next->context.pc != me->context.pc) {
        Context finished;
        transfer(&finished, &me->next->context);
        __builtin_unreachable();
      }
    }
  }

  static constexpr Kernel describe(u32 max_threads = 1024, u32 = 0, u32 = 0) {
    return {start, layout.offsets, layout.sizes, sizeof...(Parameters), max_threads};
  }
};

}  // namespace __sim

extern "C" SIM_EXPORT __sim::Group** __sim_locate() { return &__sim::__sim_group; }

// Runs the chain that begins at `group->current`.
extern "C" SIM_EXPORT void __sim_resume(__sim::Group* group) {
  __sim::transfer(&group->scheduler.context, &group->current->context);
}
