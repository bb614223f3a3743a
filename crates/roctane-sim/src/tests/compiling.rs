use super::*;

const STORE: &str = r#"extern "C" __global__ void store(int* out) { *out = 1; }"#;

#[test]
fn headers_options_and_predefined_macros_reach_the_source() {
    let rig = Rig::new("gfx1201");
    let source = r#"
        #include "lib/seven.h"
        #define KERNEL(name) extern "C" __global__ void name##_made(int* out)
        #if __HIP_DEVICE_COMPILE__ && __AMDGCN__ && __gfx1201__ && __GFX12__ && !defined(__gfx1100__)
        namespace inner { KERNEL(macro) { *out = SEVEN * MATRIX + OFFSET; } }
        #else
        KERNEL(absent) {}
        #endif
        __global__ void mangled() {}
    "#;
    let code = rig.compile(source, &["--offload-arch=gfx1201", "-O3", "-DMATRIX=6", "-D", "OFFSET=100"]).unwrap();
    let (module, out) = (get!(rig.hipModuleLoadData(code.as_ptr().cast())), rig.pinned(&[0]));
    assert_eq!(rig.run(get!(rig.hipModuleGetFunction(module, c"macro_made".as_ptr())), 1, 1, out), hipSuccess);
    assert_eq!((read::<i32>(out, 1), rig.machine.counts().compilations), (vec![142], 1));
    for name in [c"absent_made", c"mangled"] {
        assert_eq!(status!(rig.hipModuleGetFunction(&mut null_mut(), module, name.as_ptr())), hipErrorNotFound);
    }
}

#[test]
fn what_cannot_be_built_is_explained_in_the_log() {
    let rig = Rig::new("gfx1100");
    let huge_frame = r#"extern "C" __global__ void k(int i) { volatile int x[50000]; x[i] = 1; }"#;
    for (source, options, words) in [
        ("\nint x = y;", &[][..], "test.hip:2"),
        ("#include <stdint.h>", &[], "stdint.h"),
        (huge_frame, &[], "frame size"),
        (STORE, &["--fast"], "unknown argument: '--fast'"),
        (STORE, &["--offload-arch=sm_90"], "invalid target ID"),
    ] {
        let log = rig.compile(source, options).unwrap_err();
        assert!(log.contains(words), "{log}");
    }
}

#[test]
fn lds_is_limited_for_each_kernel_and_includes_that_of_its_callees() {
    let rig = Rig::new("gfx1100");
    let source = r#"
        template <int N> __device__ __attribute__((noinline)) char peek(int i) { __shared__ char x[N]; return x[i]; }
        extern "C" __global__ void first(char* out) { __shared__ char y[32768]; *out = y[*out] + peek<BYTES>(*out); }
        extern "C" __global__ void second(char* out) { *out = peek<65536>(*out); }
    "#;
    rig.compile(source, &["-DBYTES=32768"]).unwrap();
    let log = rig.compile(source, &["-DBYTES=32769"]).unwrap_err();
    assert!(log.contains("local memory (65537) exceeds limit (65536) in 'first'"), "{log}");
}

#[test]
fn a_damaged_or_foreign_code_object_is_refused() {
    let rig = Rig::new("gfx90a");
    let load = |code: &[u8]| status!(rig.hipModuleLoadData(&mut null_mut(), code.as_ptr().cast()));
    for foreign in ["--offload-arch=gfx942", "--offload-arch=gfx90a:xnack+"] {
        assert_eq!(load(&rig.compile(STORE, &[foreign]).unwrap()), hipErrorNoBinaryForGpu);
    }
    let code = rig.compile(STORE, &["--offload-arch=gfx90a"]).unwrap();
    for at in (0..64).chain((64..code.len()).step_by(509)) {
        let mut damaged = code.clone();
        damaged[at] ^= 0x10;
        assert_eq!(load(&damaged), hipErrorInvalidImage, "byte {at}");
    }
    assert_eq!(status!(rig.hipModuleLoadData(&mut null_mut(), null())), hipErrorInvalidImage);
    assert_eq!(load(&code), hipSuccess);
}

#[test]
fn a_code_object_cut_short_at_the_end_of_mapped_memory_is_refused() {
    let rig = Rig::new("gfx1100");
    let code = rig.compile(STORE, &[]).unwrap();
    unsafe {
        let (span, flags) = (1 << 16, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let pages = libc::mmap(null_mut(), 2 * span, libc::PROT_NONE, flags, -1, 0);
        assert_eq!(libc::mprotect(pages, span, libc::PROT_READ | libc::PROT_WRITE), 0);
        for kept in [3, 1000] {
            write(pages.byte_add(span - kept), &code[..kept]);
            assert_eq!(rig.hip.hipModuleLoadData(&mut null_mut(), pages.byte_add(span - kept)), hipErrorInvalidImage);
        }
        libc::munmap(pages, 2 * span);
    }
}
