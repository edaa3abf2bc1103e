//! The CPU kernels against the portable ops, and against themselves in other batches and thread counts.

mod delta;
mod q8_cache;

use std::ops::Range;

use candle_core::Result;
use fastrand::Rng;

use super::case::Case;
use super::cases::cases;
use super::cases::products::random_mixture;
use super::cases::rows::norm;
use super::random::{noise, random_matrix, random_tensor};
use super::startup::fall_back;
use crate::backend::{Backend, BackendOptions, Implementation, Op};
use crate::cpu::simd::Isa;
use crate::format::Format;
use crate::ops::{Attention, Linear, pool_scores};
use crate::options::{DeviceChoice, KvDtype};
use crate::spec::{PAGE_TOKENS, RowShape, Step};
use crate::storage::{KvRows, StepMetadata, Tensor};
use crate::weights::Matrix;

/// `KvDtype::F32` stands for full precision throughout.
fn cpu_backend(threads: usize, isa: Isa, kv_dtype: KvDtype) -> Backend {
    let exact = kv_dtype == KvDtype::F32;
    let options = BackendOptions {
        device: DeviceChoice::Cpu,
        threads: Some(threads),
        isa: Some(isa),
        exact,
        kv_dtype,
        ..BackendOptions::default()
    };
    Backend::new(&options).unwrap()
}

fn cpu(isa: Isa, kv_dtype: KvDtype) -> Backend {
    cpu_backend(3, isa, kv_dtype)
}

fn default_backend() -> Backend {
    cpu(Isa::best(), KvDtype::Auto)
}

/// The seeds of each case. Emulated runs ask for fewer.
fn seeds() -> Range<u64> {
    0..std::env::var("KERNEL_TEST_SEEDS").map_or(6, |count| count.parse().unwrap())
}

fn assert_agrees(backend: &Backend, ops: &[Op]) {
    for case in cases(backend, &Format::ALL).iter().filter(|case| ops.contains(&case.op)) {
        for seed in seeds() {
            let result = case.check(backend, seed);
            assert!(result.passed(), "{case} on {backend}, seed {seed}: {result}");
        }
    }
}

fn bits(values: Vec<f32>) -> Vec<u32> {
    values.into_iter().map(f32::to_bits).collect()
}

#[test]
fn every_instruction_set_agrees_with_the_portable_ops() {
    for isa in Isa::available() {
        assert_agrees(&cpu(isa, KvDtype::Auto), &Op::ALL);
        assert_agrees(&cpu(isa, KvDtype::Q8), &[Op::Attention, Op::Indexer]);
        assert_agrees(&cpu(isa, KvDtype::F32), &[Op::Linear, Op::Attention, Op::Indexer]);
    }
}

/// Under emulation, the script knows which CPU it asked for.
#[test]
fn the_best_instruction_set_is_chosen_and_can_be_named() {
    assert_eq!(Isa::best().to_string().parse(), Ok(Isa::best()));
    if let Ok(expected) = std::env::var("EXPECTED_ISA") {
        assert_eq!(Isa::best().to_string(), expected);
    }
}

#[test]
fn weights_left_in_their_files_agree() {
    assert_agrees(&default_backend().without_repacking(), &[Op::Linear]);
}

/// Integer activations round to themselves if each group has a 127 and, against eight-bit codes, no two neighbours add
/// up to more. So only the weights are under test, tightly. Constant rows of extreme codes would overflow a 16-bit sum
/// that is widened late.
fn product_without_rounding(backend: &Backend, format: Format, rng: &mut Rng) -> Result<Vec<f32>> {
    let mut x: Vec<f32> =
        (0..13 * 512).map(|i| if i % 32 == 0 { 127.0 } else { rng.i8(-127..).into() }).collect();
    x[..512].fill(127.0);
    if matches!(format, Format::Q8_0 | Format::IQ4_NL | Format::IQ4_XS) {
        for [first, second] in x.as_chunks_mut().0 {
            *second = (*first + *second).clamp(-127.0, 127.0) - *first;
        }
    }
    let x = Tensor::from_rows(backend, x, 512)?;
    let extreme: Vec<f32> = (0..40 * 512).map(|i| if i % 32 == 0 { -1.0 } else { 0.99 }).collect();
    let extreme =
        Matrix::from_values(format, 512, &extreme).or_else(|_| random_matrix(format, 40, 512, rng))?;
    let random = random_matrix(format, 40, 512, rng)?;
    let product = |weight| Linear::new(backend, weight)?.forward(&x)?.to_vec();
    Ok(product(extreme)?.into_iter().map(|y| y / 512.0).chain(product(random)?).collect())
}

#[test]
fn quantised_products_are_exact_on_inputs_that_need_no_rounding() {
    for isa in Isa::available() {
        for format in Format::ALL {
            let case = Case::new(Op::Linear, "exact", move |b, rng| product_without_rounding(b, format, rng));
            let error = case.check(&cpu(isa, KvDtype::Auto), 1).error.unwrap();
            assert!(error < 1e-5, "{format} on {isa}: {error}");
        }
    }
}

/// Two such products would overflow the 16 bits that some instruction sets first add them in.
#[test]
fn the_largest_eight_bit_codes_meet_constant_inputs() -> Result<()> {
    for isa in Isa::available() {
        let backend = cpu(isa, KvDtype::Auto);
        let linear = Linear::new(&backend, Matrix::from_values(Format::Q8_0, 64, &[127.0; 64])?)?;
        for input in [1.0, -1.0] {
            let product = linear.forward(&Tensor::from_rows(&backend, vec![input; 64], 64)?)?.to_vec()?[0];
            assert!((product / (64.0 * 127.0 * input) - 1.0).abs() < 0.01, "{product} on {isa}");
        }
    }
    Ok(())
}

#[test]
fn a_token_gets_the_outputs_that_it_wants_and_not_those_of_another() -> Result<()> {
    const ROWS: usize = 150;
    let backend = default_backend();
    let rng = &mut Rng::with_seed(0);
    let linear = Linear::new(&backend, random_matrix(Format::Q6_K, ROWS, 256, rng)?)?;
    let x = random_tensor(&backend, &[2, 256], rng)?;
    let all = linear.forward(&x)?.to_vec()?;
    let some = linear.forward_outputs(&x, &[vec![0..40, 5..6, 149..150], vec![3..4, 70..71]])?.to_vec()?;
    // Outputs come in bands of 32.
    let computed = [0..64, 128..ROWS, ROWS..ROWS + 32, ROWS + 64..ROWS + 96];
    for (index, (&output, &expected)) in some.iter().zip(&all).enumerate() {
        let is_computed = computed.iter().any(|run| run.contains(&index));
        assert_eq!(output, if is_computed { expected } else { f32::NEG_INFINITY }, "output {index}");
    }
    Ok(())
}

#[test]
fn one_thread_and_sixty_four_give_the_same_bits() {
    let one = cpu_backend(1, Isa::best(), KvDtype::Auto);
    let many = cpu_backend(64, Isa::best(), KvDtype::Auto);
    for case in cases(&one, &[Format::BF16, Format::Q4_K]) {
        assert!(bits(case.run(&one, 0).unwrap()) == bits(case.run(&many, 0).unwrap()), "{case}");
    }
}

/// Alone, a token takes the mat-vec kernels; in a batch, each size of tile and the unpacked band.
#[test]
fn on_every_instruction_set_a_token_has_the_same_products_in_any_batch() -> Result<()> {
    const TOKENS: usize = 47;
    const WIDTH: usize = 256;
    for isa in Isa::available() {
        let backend = cpu(isa, KvDtype::Auto);
        let rng = &mut Rng::with_seed(0);
        let x = random_tensor(&backend, &[TOKENS, WIDTH], rng)?;
        for format in Format::ALL {
            let linear = Linear::new(&backend, random_matrix(format, 40, WIDTH, rng)?)?;
            let mixture = random_mixture(&backend, format, WIDTH, true, rng)?;
            let both = |x: &Tensor| linear.forward(x)?.join_columns(&mixture.forward(x)?);
            let together = both(&x)?;
            for count in [1, 2, 3, 5, 7, 8] {
                let first = rng.usize(..TOKENS - count);
                let apart = both(&x.narrow(0, first, count)?)?;
                assert!(
                    bits(apart.to_vec()?) == bits(together.narrow(0, first, count)?.to_vec()?),
                    "{format} on {isa}"
                );
            }
        }
    }
    Ok(())
}

/// The chunk reaches past a segment's end, and a lone token is split among threads where a chunk's is not.
#[test]
fn on_every_instruction_set_a_token_attends_the_same_in_any_chunk() -> Result<()> {
    const LEN: usize = 1060;
    const CHUNK: Range<usize> = 990..LEN;
    let pages: Vec<u32> = (0..LEN.div_ceil(PAGE_TOKENS) as u32).rev().collect();
    let step_of = |positions: &Range<usize>| {
        let mut step = Step::default();
        step.push(&vec![0; positions.len()], positions.start, &pages, 0);
        step
    };
    for isa in Isa::available() {
        for (kv_dtype, heads) in
            [(KvDtype::Auto, 20), (KvDtype::Q8, 3), (KvDtype::Q8, 20), (KvDtype::F32, 18)]
        {
            let backend = cpu_backend(2, isa, kv_dtype);
            let rng = &mut Rng::with_seed(0);
            let mut rows = KvRows::new(&backend, RowShape { heads: 1, width: 40 }, pages.len())?;
            // A value of exactly zero shows any trace of a later token.
            let mut values = noise(LEN * 40, rng);
            for row in values.chunks_mut(40).take(CHUNK.start + 10) {
                row[0] = 0.0;
            }
            let values = Tensor::new(&backend, values, (LEN, 1, 40))?;
            rows.write(&values, &StepMetadata::new(&backend, &step_of(&(0..LEN)))?)?;
            let queries = random_tensor(&backend, &[LEN, heads, 40], rng)?;
            let weights = random_tensor(&backend, &[LEN, heads], rng)?;

            // For each token, its attention and then its indexer's scores.
            let run = |positions: Range<usize>| -> Result<Vec<Vec<u32>>> {
                let step = step_of(&positions);
                let step = StepMetadata::new(&backend, &step)?;
                let queries = queries.narrow(0, positions.start, positions.len())?;
                let weights = weights.narrow(0, positions.start, positions.len())?;
                let mixed = Attention::latent(&rows, 32, 0.7, None).forward(&queries, None, &step)?;
                let mut results: Vec<_> =
                    bits(mixed.to_vec()?).chunks(heads * 32).map(<[u32]>::to_vec).collect();
                pool_scores(&queries, &weights, &rows, &step, 0, 1, |token, scores| {
                    results[token].extend(scores.iter().map(|score| score.to_bits()));
                })?;
                Ok(results)
            };
            let together = run(CHUNK)?;
            for part in [990..991, 995..1002, 1023..1024, 1024..1025, 1020..1041, 1059..LEN] {
                let expected = &together[part.start - CHUNK.start..][..part.len()];
                assert!(run(part.clone())? == expected, "{part:?} with {kv_dtype:?} rows on {isa}");
            }
        }
    }
    Ok(())
}

/// Each tile's scores are far above the last one's, so all that was summed before must be scaled down.
fn rising_scores(backend: &Backend, _: &mut Rng) -> Result<Vec<f32>> {
    const LEN: usize = 2 * PAGE_TOKENS;
    let mut step = Step::default();
    step.push(&[0; LEN], 0, &[0, 1], 0);
    let step = StepMetadata::new(backend, &step)?;
    let mut rows = KvRows::new(backend, RowShape { heads: 1, width: 1 }, 2)?;
    rows.write(&Tensor::new(backend, (0..LEN).map(|key| key as f32).collect(), (LEN, 1, 1))?, &step)?;
    let queries = Tensor::new(backend, vec![1.0; LEN], (LEN, 1, 1))?;
    Attention::grouped(&rows, &rows, 0.5).forward(&queries, None, &step)?.to_vec()
}

#[test]
fn attention_follows_scores_that_keep_rising() {
    for isa in Isa::available() {
        let result = Case::new(Op::Attention, "rising", rising_scores).check(&cpu(isa, KvDtype::Auto), 0);
        assert!(result.passed(), "{isa}: {result}");
    }
}

/// Moving an op to the CPU needs a GPU to move it from; `scripts/check-gpu` tests that.
#[test]
fn a_device_with_no_correct_implementation_is_refused() {
    for op in Op::ALL {
        let case = Case::new(op, "broken", |backend, rng| {
            let is_oracle = backend.implementation(Op::Norm) == Implementation::Portable;
            Ok(norm(backend, rng)?.iter().map(|y| if is_oracle { *y } else { y * 1.01 }).collect())
        });
        // At full precision no op is allowed to be one percent off.
        let refusal =
            fall_back(&cpu(Isa::best(), KvDtype::F32), &[op], &[case]).err().expect("a refusal").to_string();
        assert!(refusal.contains(&format!("{op:?} (broken)")), "{refusal}");
        assert!(refusal.contains("`--device cpu`"), "{refusal}");
    }
}
