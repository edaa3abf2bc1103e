//! Branches, and the instructions that span lanes.

use half::{bf16, f16};
use ruminate_emulator::EmulatorSettings;

use crate::{TestGpu, expect_lanes, expect_values};

#[test]
fn lanes_that_diverge_join_up_again() {
    let body = "mov.u32 %r0, 0;
        mov.u32 %r1, 0;
        again: add.u32 %r2, %r1, 0;
        add.u32 %r0, %r0, %r2;
        add.u32 %r1, %r1, 1;
        setp.le.u32 %p0, %r1, %t;
        @%p0 bra again;
        shfl.sync.bfly.b32 %r0, %r0, 31, 31, -1;";
    expect_lanes(body, |t| (0..=31 - t).sum());
}

#[test]
fn indexed_branches() {
    let body = "and.b32 %r1, %t, 1;
        targets: .branchtargets even, odd;
        brx.idx %r1, targets;
        even: mov.u32 %r0, 10;
        bra.uni done;
        odd: mov.u32 %r0, 20;
        done:";
    expect_lanes(body, |t| 10 + t % 2 * 10);
}

#[test]
fn shuffles() {
    expect_lanes("shfl.sync.up.b32 %r0|%p0, %t, 2, 0, -1;", |t| if t < 2 { t } else { t - 2 });
    expect_lanes("shfl.sync.down.b32 %r0, %t, 1, 0x181f, -1;", |t| if t % 8 == 7 { t } else { t + 1 });
    expect_lanes("shfl.sync.idx.b32 %r0, %t, 3, 0x101f, -1;", |t| t / 16 * 16 + 3);
}

#[test]
fn votes_and_reductions() {
    expect_values(&[
        ("setp.lt.u32 %p0, %t, 3; vote.sync.ballot.b32 %r0, %p0, -1;", 7),
        ("setp.lt.u32 %p0, %t, 3; vote.sync.any.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;", 1),
        ("setp.lt.u32 %p0, %t, 3; vote.sync.all.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;", 0),
        ("setp.lt.u32 %p0, %t, 3; bar.red.popc.u32 %r0, 0, %p0;", 3),
        ("sub.s32 %r1, %t, 4; redux.sync.min.s32 %r0, %r1, -1;", -4i32 as u32),
        ("sub.s32 %r1, %t, 4; redux.sync.max.u32 %r0, %r1, -1;", u32::MAX),
    ]);
    let halves =
        "setp.lt.u32 %p0, %t, 16; selp.b32 %r1, 0xffff, 0xffff0000, %p0; redux.sync.add.u32 %r0, %t, %r1;";
    expect_lanes(halves, |t| if t < 16 { (0..16).sum() } else { (16..32).sum() });
}

#[test]
fn matrix_loads() {
    // Row `r` of the four tiles holds the halves from `8 * r` on.
    let fill = "mad.lo.u32 %r1, %t, 12, %own;
        mad.lo.u32 %r2, %t, 0x80008, 0x10000;
        add.u32 %r3, %r2, 0x20002;
        add.u32 %r4, %r2, 0x40004;
        add.u32 %r5, %r2, 0x60006;
        st.shared.v4.u32 [%r1], {%r2, %r3, %r4, %r5};
        bar.warp.sync -1;
        ldmatrix.sync.aligned.m8n8";
    let pair = |first: u32, step: u32| first | (first + step) << 16;
    expect_lanes(&format!("{fill}.x1.shared.b16 {{%r0}}, [%r1];"), |t| pair(2 * t, 1));
    expect_lanes(&format!("{fill}.x4.shared.b16 {{%r6, %r7, %r8, %r0}}, [%r1];"), |t| pair(192 + 2 * t, 1));
    expect_lanes(&format!("{fill}.x2.trans.shared.b16 {{%r6, %r0}}, [%r1];"), |t| {
        pair(64 + t % 4 * 16 + t / 4, 8)
    });
}

/// Multiplies small whole numbers, laid out by the ISA's formulas for a fragment's rows and columns.
fn check_product(opcode: &str, depth: usize, item_bits: usize, item: fn(i32) -> u32, sum: fn(i32) -> u32) {
    let a = |row: usize, k: usize| ((row * 7 + k * k * 3) % 23) as i32 - 11;
    let b = |k: usize, col: usize| ((k * 5 + col * col) % 19) as i32 - 9;
    let packed = 32 / item_bits;
    let word =
        |value: &dyn Fn(usize) -> i32| (0..packed).map(|i| item(value(i)) << (i * item_bits)).sum::<u32>();
    let first_k = |lane: usize, tile: usize| (lane % 4 + 4 * tile) * packed;
    let mut input = Vec::new();
    for register in 0..4 {
        let row = |lane: usize| lane / 4 + register % 2 * 8;
        input.extend((0..32).map(|lane| word(&|i| a(row(lane), first_k(lane, register / 2) + i))));
    }
    for register in 0..2 {
        input.extend((0..32).map(|lane| word(&|i| b(first_k(lane, register) + i, lane / 4))));
    }

    let factors = if depth == 8 * packed { "{%r0, %r1, %r2, %r3}, {%r4, %r5}" } else { "{%r0, %r1}, {%r4}" };
    let mut body = String::new();
    for register in 0..6 {
        body += &format!("ld.global.u32 %r{register}, [%in+{}];", 128 * register);
    }
    body += &format!("mov.b32 %r6, {};", sum(1000));
    body += &format!(
        "mma.sync.aligned.m16n8k{depth}.row.col.{opcode} {{%r6, %r7, %r8, %r9}}, {factors}, {{%r6, %r6, %r6, %r6}};"
    );
    for register in 0..4 {
        body += &format!("st.global.u32 [%out+{}], %r{};", 128 * register, 6 + register);
    }
    let output = TestGpu::new(EmulatorSettings::default(), &input).run(&body, 1, 32).unwrap();
    for (index, got) in output.into_iter().enumerate() {
        let row = index % 32 / 4 + index / 64 * 8;
        let col = index % 4 * 2 + index / 32 % 2;
        assert_eq!(got, sum(1000 + (0..depth).map(|k| a(row, k) * b(k, col)).sum::<i32>()), "{opcode}");
    }
}

#[test]
fn matrix_products() {
    let float = |x: i32| (x as f32).to_bits();
    check_product("f32.f16.f16.f32", 16, 16, |x| f16::from_f32(x as f32).to_bits().into(), float);
    check_product("f32.bf16.bf16.f32", 16, 16, |x| bf16::from_f32(x as f32).to_bits().into(), float);
    check_product("f32.tf32.tf32.f32", 8, 32, |x| (x as f32).to_bits() | 0x1fff, float);
    check_product("s32.s8.s8.s32", 32, 8, |x| (x as u8).into(), |x| x as u32);
    check_product("s32.s8.s8.s32", 16, 8, |x| (x as u8).into(), |x| x as u32);
}
