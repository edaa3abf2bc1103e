//! The CPU's eight-bit cache on the rows that strain it, and on rows that an earlier version stored.

use candle_core::Result;
use fastrand::Rng;

use super::cpu;
use crate::backend::{Backend, Implementation, Op};
use crate::check::case::Case;
use crate::check::random::noise;
use crate::cpu::simd::Isa;
use crate::ops::Attention;
use crate::options::KvDtype;
use crate::spec::{PAGE_TOKENS, RowShape, Step};
use crate::storage::{KvRows, StepMetadata, Tensor};

const RANK: usize = 512;
const WIDTH: usize = RANK + 64;
const SHAPE: RowShape = RowShape { heads: 1, width: WIDTH };
const HEADS: usize = 20;

/// The tokens of page 0 from `start` on.
fn step_from(start: usize) -> Step {
    let mut step = Step::default();
    step.push(&vec![0; PAGE_TOKENS - start], start, &[0], 0);
    step
}

fn page_of(backend: &Backend, values: Vec<f32>) -> Result<KvRows> {
    let mut rows = KvRows::new(backend, SHAPE, 1)?;
    rows.write(
        &Tensor::new(backend, values, (PAGE_TOKENS, 1, WIDTH))?,
        &StepMetadata::new(backend, &step_from(0))?,
    )?;
    Ok(rows)
}

/// The attention of the page's last token.
fn attend(backend: &Backend, rows: &KvRows, queries: Vec<f32>) -> Result<Vec<f32>> {
    let step = step_from(PAGE_TOKENS - 1);
    let queries = Tensor::new(backend, queries, (1, HEADS, WIDTH))?;
    Attention::latent(rows, RANK, 0.1, None)
        .forward(&queries, None, &StepMetadata::new(backend, &step)?)?
        .to_vec()
}

fn assert_agrees(name: &'static str, run: fn(&Backend, &mut Rng) -> Result<Vec<f32>>) {
    for isa in Isa::available() {
        let result = Case::new(Op::Attention, name, run).check(&cpu(isa, KvDtype::Q8), 0);
        assert!(result.passed(), "{name} on {isa}: {result}");
    }
}

#[test]
fn a_latent_survives_positional_values_a_thousand_times_as_large() {
    assert_agrees("large positional values", |backend, rng| {
        let mut scaled = |count: usize, factor: f32| -> Vec<f32> {
            let values = noise(count * WIDTH, rng).into_iter().enumerate();
            values.map(|(index, value)| if index % WIDTH < RANK { value } else { value * factor }).collect()
        };
        let rows = page_of(backend, scaled(PAGE_TOKENS, 1000.0))?;
        attend(backend, &rows, scaled(HEADS, 0.001))
    });
}

/// Rotated, a lone value in each 128 fills them with the largest code, in the queries and the rows alike. Equal
/// scores do the same to the weights.
#[test]
fn the_largest_codes_overflow_no_sum() {
    assert_agrees("largest codes", |backend, _| {
        let row = |sign: f32| (0..WIDTH).map(move |index| if index % 128 == 0 { sign } else { 0.0 });
        let sign = |index: usize| if index < 8 { -1.0 } else { 1.0 };
        let rows = page_of(backend, (0..PAGE_TOKENS).map(sign).flat_map(row).collect())?;
        attend(backend, &rows, (0..HEADS).map(sign).flat_map(row).collect())
    });
}

#[test]
fn rows_of_version_1_are_read() {
    assert_agrees("version 1", |backend, rng| {
        const SCALE: f32 = 1e-4;
        let mut bytes = Vec::new();
        let mut values = Vec::new();
        for _ in 0..PAGE_TOKENS {
            let codes: Vec<i8> = (0..WIDTH).map(|_| rng.i8(-127..)).collect();
            let factors: Vec<u8> = (0..WIDTH / 16).map(|_| rng.u8(1..100)).collect();
            bytes.extend(SCALE.to_le_bytes());
            bytes.extend(codes.iter().map(|&code| code as u8));
            bytes.extend(&factors);
            values.extend(
                (0..WIDTH).map(|index| SCALE * f32::from(codes[index]) * f32::from(factors[index / 16])),
            );
        }
        // The portable implementation is given what the bytes stand for.
        let mut rows = [page_of(backend, values)?];
        if backend.implementation(Op::Attention) == Implementation::Cpu {
            rows = [KvRows::new(backend, SHAPE, 1)?];
            KvRows::import(&mut rows, 0, PAGE_TOKENS, &bytes)?;
        }
        attend(backend, &rows[0], noise(HEADS * WIDTH, rng))
    });
}

#[test]
fn a_stored_page_comes_back_to_the_bit_on_any_instruction_set() -> Result<()> {
    let values = noise(PAGE_TOKENS * WIDTH, &mut Rng::with_seed(0));
    let stored = KvRows::export(&[page_of(&cpu(Isa::best(), KvDtype::Q8), values)?], 0, PAGE_TOKENS)?;
    for isa in Isa::available() {
        let mut rows = [KvRows::new(&cpu(isa, KvDtype::Q8), SHAPE, 1)?];
        KvRows::import(&mut rows, 0, PAGE_TOKENS, &stored)?;
        assert!(KvRows::export(&rows, 0, PAGE_TOKENS)? == stored, "{isa}");
    }
    Ok(())
}
