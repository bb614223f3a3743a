//! Each matrix builtin against a plain product, in the lane layouts of AMD's matrix instruction calculator.

use half::{bf16, f16};
use rstest::rstest;

use super::*;

/// The sizes of a builtin's vectors, and the k and i of element `e` in lane group `g`.
#[derive(Clone, Copy)]
struct Layout {
    lanes: usize,
    operands: usize,
    k: fn(usize, usize) -> usize,
    i: fn(usize, usize) -> usize,
}

const RDNA3: Layout = Layout { lanes: 32, operands: 16, k: |_, e| e, i: |g, e| 2 * e + g };
const RDNA4: Layout = Layout { lanes: 32, operands: 8, k: |g, e| 8 * (e / 4) + 4 * g + e % 4, i: |g, e| 8 * g + e };
const CDNA: Layout = Layout { lanes: 64, operands: 4, k: |g, e| 4 * g + e, i: |g, e| 4 * g + e };
const CDNA_K8: Layout = Layout { operands: 2, k: |g, e| 2 * g + e, ..CDNA };

const W1: &str = "wmma_f32_16x16x16_f16_w32";

fn source(builtin: &str, layout: Layout) -> String {
    format!(
        r#"typedef {} Operand __attribute__((vector_size({})));
        typedef float Sums __attribute__((vector_size({})));
        extern "C" __global__ void product(const Operand* a, const Operand* b, Sums* c) {{
          const int t = blockIdx.x * blockDim.x + threadIdx.x;
          c[t] = __builtin_amdgcn_{builtin}(a[t], b[t], c[t]{});
        }}"#,
        if builtin.contains("bf16") { "short" } else { "_Float16" },
        layout.operands * 2,
        1024 / layout.lanes,
        if builtin.contains("mfma") { ", 0, 0, 0" } else { "" },
    )
}

/// One value for each element of each lane of `waves` waves, from (wave, r, g, e).
fn spread<T>(waves: usize, layout: Layout, each: usize, value: impl Fn(usize, usize, usize, usize) -> T) -> Vec<T> {
    let at = |n| value(n / each / layout.lanes, n / each % 16, n / each % layout.lanes / 16, n % each);
    (0..waves * layout.lanes * each).map(at).collect()
}

/// Whether four waves' products are right. The values are small integers, so every order of summing is exact.
fn multiplies_correctly(rig: &Rig, builtin: &str, layout: Layout) -> bool {
    let entry = |seed: usize, x: usize, y: usize| ((seed * 256 + x * 16 + y).pow(2) % 251 % 17) as f32 - 8.0;
    let bits = |x| if builtin.contains("bf16") { bf16::from_f32(x).to_bits() } else { f16::from_f32(x).to_bits() };
    let (Layout { operands, k, i, .. }, sums) = (layout, 256 / layout.lanes);
    let a = rig.pinned(&spread(4, layout, operands, |w, r, g, e| bits(entry(w, r, k(g, e)))));
    let b = rig.pinned(&spread(4, layout, operands, |w, r, g, e| bits(entry(w + 4, k(g, e), r))));
    let c = rig.pinned(&spread(4, layout, sums, |w, r, g, e| entry(w + 8, i(g, e), r)));
    let depth = k(layout.lanes / 16 - 1, operands - 1) + 1;
    let expected = spread(4, layout, sums, |w, r, g, e| {
        entry(w + 8, i(g, e), r) + (0..depth).map(|k| entry(w, i(g, e), k) * entry(w + 4, k, r)).sum::<f32>()
    });
    assert_eq!(rig.run(rig.kernel(&source(builtin, layout), "product"), 2, 2 * layout.lanes as u32, [a, b, c]), 0);
    assert_eq!(rig.machine.counts().kernel("product").matrix_ops, 4);
    read::<f32>(c, expected.len()) == expected
}

#[rstest]
#[case("gfx1100", W1, RDNA3, "gfx1201")]
#[case("gfx1151", "wmma_f32_16x16x16_bf16_w32", RDNA3, "gfx1030")]
#[case("gfx1201", "wmma_f32_16x16x16_f16_w32_gfx12", RDNA4, "gfx1100")]
#[case("gfx1200", "wmma_f32_16x16x16_bf16_w32_gfx12", RDNA4, "gfx1250")]
#[case("gfx942", "mfma_f32_16x16x16f16", CDNA, "gfx906")]
#[case("gfx90a", "mfma_f32_16x16x16bf16_1k", CDNA, "gfx908")]
#[case("gfx908", "mfma_f32_16x16x8bf16", CDNA_K8, "gfx942")]
fn a_builtin_multiplies_in_its_layout_on_the_chips_that_have_it(
    #[case] arch: &str,
    #[case] builtin: &str,
    #[case] layout: Layout,
    #[case] lacking: &str,
) {
    assert!(multiplies_correctly(&Rig::new(arch), builtin, layout));
    assert!(!multiplies_correctly(&Rig::on(Machine::new([spec(arch).foreign_matrix_layout()])), builtin, layout));
    assert!(Rig::new(lacking).compile(&source(builtin, layout), &[]).unwrap_err().contains(builtin));
}

#[test]
fn every_f16_value_is_widened_exactly() {
    let (rig, waves) = (Rig::new("gfx1100"), 4096);
    let code = |wave: usize, row: usize| (wave * 16 + row) as u16;
    let a = rig.pinned(&spread(waves, RDNA3, 16, |w, r, _, e| if e == w % 16 { code(w, r) } else { 0 }));
    let (b, c) = (rig.pinned(&vec![f16::ONE; waves * 512]), rig.pinned(&vec![0f32; waves * 256]));
    assert_eq!(rig.run(rig.kernel(&source(W1, RDNA3), "product"), waves as u32, 32, [a, b, c]), hipSuccess);
    let expected = spread(waves, RDNA3, 8, |w, _, g, e| f16::from_bits(code(w, 2 * e + g)).to_f32());
    for (got, want) in read::<f32>(c, waves * 256).into_iter().zip(expected) {
        assert!(got == want || (got.is_nan() && want.is_nan()), "{got} for {want}");
    }
}

#[rstest]
#[case(32, [1, 0], "lanes 16-31 that differ")]
#[case(32, [0, 1], "lanes 16-31 that differ")]
#[case(31, [0, 0], "without all the lanes")]
fn rdna3_needs_a_whole_wave_whose_halves_agree(#[case] threads: u32, #[case] last: [u16; 2], #[case] words: &str) {
    let rig = Rig::new("gfx1100");
    let [a, b] = last.map(|last| rig.pinned(&[&[0; 511][..], &[last]].concat()));
    let kernel = rig.kernel(&source(W1, RDNA3), "product");
    rig.assert_caught(rig.run(kernel, 1, threads, [a, b, rig.pinned(&[0f32; 256])]), words);
}

#[test]
fn the_packed_dot_product_adds_two_products_where_it_exists() {
    let source = r#"typedef _Float16 Two __attribute__((vector_size(4)));
        extern "C" __global__ void dot(float* x) { *x = __builtin_amdgcn_fdot2(Two{2, 3}, Two{5, 7}, *x, false); }"#;
    let rig = Rig::new("gfx1030");
    let out = rig.pinned(&[0.5f32]);
    assert_eq!((rig.run(rig.kernel(source, "dot"), 1, 1, out), read::<f32>(out, 1)), (hipSuccess, vec![31.5]));
    assert!(Rig::new("gfx1010").compile(source, &[]).is_err());
}
