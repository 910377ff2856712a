"""The PTX of the tensor cores, and of keeping them fed."""

_FIXED = r"""
static_assert(ARCH >= 80, "asynchronous copies and bfloat16 products need sm_80");

constexpr u32 EACH_HALF = 0x00010001, SIGNS = 0x80008000;

// Each is one instruction. Given constants, the compiler would make two.
inline u32 mask_and_flip(u32 value, u32 mask, u32 flips) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(value) : "r"(mask), "r"(flips));
    return value;
}

inline u32 choose_bits(u32 mask, u32 inside, u32 outside) {
    asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(inside) : "r"(outside), "r"(mask));
    return inside;
}

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A warp's 16 x 8 sums gain a (16 x 16) times b (16 x 8). Lane 4g + t holds rows g and g + 8 of a,
// column g of b, the same four positions along both, and columns 2t and 2t + 1 of the sums.
template <Dtype TYPE> inline void multiply_add(float (&sums)[4], uint4 a, u32 b0, u32 b1) {
    #define MULTIPLY_ADD(type)                                                \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
            : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (TYPE == FLOAT16) MULTIPLY_ADD("f16");
    else MULTIPLY_ADD("bf16");
}

// Four 8 x 8 matrices, as the b of two such products. Lane 8i + g points at matrix i's row g.
inline void load_matrices(u32 (&words)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row)));
}

// On sm_90a a warpgroup, four warps with one b in shared memory, can queue products in batches.
inline void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Wait for all but the last PENDING batches.
template <int PENDING> inline void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know when a queued product uses a register. These fix one in the order.
inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
inline void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// What this thread has stored to shared memory becomes visible to queued products.
inline void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Names a b whose rows are 128 bytes each, with 16-byte piece p of row r at p ^ r % 8.
// Adding 1 to the name moves it on by a piece.
inline u64 name_matrix(const void* first) {
    return (shared_address(first) >> 4 & 0x3FFF) | (u64)(8 * 128 >> 4) << 32 | 1ull << 62;
}

// A warpgroup gives up registers, for another to take. A COUNT of 0 leaves them as they are.
template <int COUNT> inline void keep_registers() {
    if constexpr (COUNT) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> inline void take_registers() {
    if constexpr (COUNT) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Start copying 16 bytes to shared memory, or zeros if they do not exist.
inline void copy_later(u32 target, const void* source, bool exists) {
    asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;"
                 "cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(target),
                 "l"(source), "r"((u32)exists));
}

// The same for `valid` bytes, and zeros for the rest of BYTES. Their neighbours are wanted soon.
template <int BYTES> inline void copy_part_later(u32 target, const void* source, int valid) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(target),
                 "l"(source), "n"(BYTES), "r"(valid));
}

inline void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for all but the last PENDING batches of this thread's copies.
template <int PENDING> inline void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// The next kernel may then start at once, if it is one that starts early.
inline void admit_next_kernel() {
    if constexpr (ARCH >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

inline void fetch_to_cache(const void* source) {
    if constexpr (ARCH >= 90) asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
}

inline void fetch_to_cache(const void* source, u32 bytes) {
    if constexpr (ARCH >= 90)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

// Opens each time that a number of threads have arrived. Others may wait for that, each alone.
struct Gate {
    u64 state;

    void expect(int count) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                     : "memory");
    }

    void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // `parity` is 0 for the first opening, 1 for the second, and so on.
    void await(u32 parity) {
        #define AWAIT(how)                                                                     \
            asm volatile("{ .reg .pred open; again: mbarrier." how ".parity.shared.b64 open, " \
                         "[%0], %1; @!open bra again; }" ::"r"(shared_address(this)),          \
                         "r"(parity) : "memory")
        if constexpr (ARCH >= 90) AWAIT("try_wait");
        else AWAIT("test_wait");
    }
};

// A barrier of the hardware's own, which costs less than a gate. COUNT threads take part, and only
// those that wait are held up. Numbers 0 and 1 have other uses.
template <int COUNT> inline void pass_barrier(int number) {
    asm volatile("bar.arrive %0, %1;" ::"r"(2 + number), "n"(COUNT) : "memory");
}

template <int COUNT> inline void await_barrier(int number) {
    asm volatile("bar.sync %0, %1;" ::"r"(2 + number), "n"(COUNT) : "memory");
}

// For the COUNT threads that have not ended, in each of SIZE thread blocks. Several blocks make a
// cluster, in which each can read the others' shared memory. That needs sm_90.
template <int COUNT, int SIZE = 1> inline void sync_threads() {
    if constexpr (SIZE == 1) asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
    else asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <int SIZE, typename T> inline const T* in_block(int rank, const T* shared) {
    if constexpr (SIZE > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
    return shared;
}
"""


def _queue_product(tiles: int) -> str:
    """A warpgroup's `multiply_add`. PTX names each register, so each width is an overload."""
    count = 4 * tiles
    names = ", ".join(f"%{n}" for n in range(count))
    sums = ", ".join(f'"+f"(sums[{n // 4}][{n % 4}])' for n in range(count))
    a, b, adds = ", ".join(f"%{count + n}" for n in range(4)), f"%{count + 4}", f"%{count + 5}"
    half, bfloat = (
        f'asm volatile("{{ .reg .pred adds; setp.ne.u32 adds, {adds}, 0; wgmma.mma_async.sync.'
        f"aligned.m64n{8 * tiles}k16.f32.{kind}.{kind} {{{names}}}, {{{a}}}, {b}, adds, 1, 1, 0; "
        f'}}" : {sums} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"((u32)adds));'
        for kind in ("f16", "bf16")
    )
    return (
        "template <Dtype TYPE>\n"
        f"inline void queue_product(float (&sums)[{tiles}][4], uint4 a, u64 b, bool adds) {{\n"
        f"    if constexpr (TYPE == FLOAT16) {half}\n    else {bfloat}\n}}\n"
    )


INSTRUCTIONS = _FIXED + "".join(map(_queue_product, (4, 8, 16)))
