//! Loads, stores, copies and atomics.

use crate::{expect_lanes, expect_values};

#[test]
fn loads_and_stores() {
    expect_lanes("ld.global.nc.L1::no_allocate.L2::128B.u32 %r0, [%in+8];", |t| t + 2);
    expect_lanes("mad.wide.u32 %d0, %t, 16, %input; ld.global.v4.u32 {_, _, %r0, _}, [%d0];", |t| 4 * t + 2);
    expect_lanes("st.shared.v4.u8 [%own], {1, %t, 0xfe, 4}; ld.shared.u32 %r0, [%own];", |t| {
        0x04fe0001 | t << 8
    });
    expect_lanes("st.shared.u16 [%own], 0xfe00; ld.shared.s8 %r0, [%own+1];", |_| -2i32 as u32);
    expect_lanes(
        ".local .align 8 .b8 stack[8]; st.local.v2.u32 [stack], {0, %t}; ld.local.u32 %r0, [stack+4];",
        |t| t,
    );
}

#[test]
fn tables_and_parameters_at_run_time_offsets() {
    let from_table =
        "and.b32 %r1, %t, 3; mov.u64 %d0, table; mad.wide.u32 %d0, %r1, 2, %d0; ld.const.u16 %r0, [%d0];";
    expect_lanes(from_table, |t| [10, 20, 30, 0][t as usize % 4]);
    let from_struct =
        "mov.b64 %d0, arguments; cvta.param.u64 %d0, %d0; ld.u64 %d1, [%d0]; ld.u32 %r0, [%d1+12];";
    expect_lanes(from_struct, |_| 3);
}

#[test]
fn generic_addresses_may_name_a_space_for_each_lane() {
    let body = "st.shared.u32 [%own], 77;
        cvt.u64.u32 %d0, %own;
        cvta.shared.u64 %d0, %d0;
        setp.lt.u32 %p0, %t, 5;
        selp.b64 %d0, %d0, %in, %p0;
        ld.u32 %r0, [%d0];";
    expect_lanes(body, |t| if t < 5 { 77 } else { t });
}

#[test]
fn an_asynchronous_copy_fills_with_zeros_past_its_source() {
    let body = "mad.wide.u32 %d0, %t, 16, %input;
        mad.lo.u32 %r1, %t, 12, %own;
        min.u32 %r2, %t, 16;
        cp.async.cg.shared.global [%r1], [%d0], 16, %r2;
        cp.async.commit_group;
        cp.async.commit_group;
        cp.async.wait_group 1;
        ld.shared.u32 %r0, [%r1+8];";
    expect_lanes(body, |t| if t > 8 { 4 * t + 2 } else { 0 });
}

#[test]
fn atomics() {
    let on_five = |atomic: &str| {
        format!("st.shared.u32 [tile], 5; bar.sync 0; {atomic}; bar.sync 0; ld.shared.u32 %r0, [tile];")
    };
    expect_values(&[
        (&on_five("atom.shared.add.u32 %r1, [tile], %t"), 5 + 496),
        (&on_five("red.shared.max.u32 [tile], %t"), 31),
        (&on_five("atom.shared.min.s32 %r1, [tile], -1"), u32::MAX),
        (&on_five("atom.shared.or.b32 %r1, [tile], 8"), 13),
        (&on_five("atom.shared.exch.b32 %r1, [tile], 8"), 8),
        (&on_five("atom.shared.cas.b32 %r1, [tile], 5, 9"), 9),
        (&on_five("atom.shared.inc.u32 %r1, [tile], 9"), (5 + 32) % 10),
        ("red.global.add.f32 [%input], 0.5; bar.sync 0; ld.global.f32 %r0, [%input];", 16f32.to_bits()),
    ]);
    expect_lanes("atom.global.add.u32 %r0, [%in], 1;", |t| t);
}
