//! The instructions that work on each lane alone.

use crate::{expect_lanes, expect_values};

#[test]
fn integers() {
    expect_values(&[
        ("mad.lo.s32 %r0, -3, 5, 100;", 85),
        ("mul.hi.s32 %r0, -2, 3;", u32::MAX),
        ("mul.hi.u32 %r0, -2, 3;", 2),
        ("mul.wide.s32 %d0, -2, 3; mov.b64 {_, %r0}, %d0;", u32::MAX),
        ("add.s64 %d0, 0x1ffffffff, 1; mov.b64 {_, %r0}, %d0;", 2),
        ("mul.hi.u64 %d0, -1, 7; cvt.u32.u64 %r0, %d0;", 6),
        ("div.s32 %r0, -7, 2;", -3i32 as u32),
        ("rem.s32 %r0, -7, 2;", -1i32 as u32),
        ("div.u32 %r0, -7, 2;", -7i32 as u32 / 2),
        ("min.s32 %r0, -1, 1;", u32::MAX),
        ("min.u32 %r0, -1, 1;", 1),
        ("max.s16 %h0, 0x8000, 1; cvt.u32.u16 %r0, %h0;", 1),
        ("abs.s32 %r0, -9;", 9),
        ("add.sat.s32 %r0, 0x7fffffff, 5;", i32::MAX as u32),
        ("add.cc.u32 %r1, -1, 2; addc.u32 %r0, 10, 20;", 31),
        ("sub.cc.u32 %r1, 1, 2; subc.u32 %r0, 20, 10;", 9),
    ]);
}

#[test]
fn bits() {
    expect_values(&[
        ("shl.b32 %r0, 1, 32;", 0),
        ("shr.s32 %r0, -8, 40;", u32::MAX),
        ("shr.u16 %h0, -1, 4; cvt.u32.u16 %r0, %h0;", 0xfff),
        ("shl.b64 %d0, 3, 31; mov.b64 {_, %r0}, %d0;", 1),
        ("shf.l.wrap.b32 %r0, 0x12345678, 0x9abcdef0, 40;", 0xbcdef012),
        ("shf.r.clamp.b32 %r0, 0x12345678, 0x9abcdef0, 40;", 0x9abcdef0),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a),
        ("prmt.b32 %r0, 0x33221100, 0x87665544, 0xf741;", 0xff874411),
        ("bfe.u32 %r0, 0xabcd, 4, 8;", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8;", 0xffffffbc),
        ("bfi.b32 %r0, 0x12, 0xffff, 4, 8;", 0xf12f),
        ("popc.b32 %r0, 0xf1;", 5),
        ("clz.b32 %r0, 0;", 32),
        ("brev.b32 %r0, 6;", 6u32.reverse_bits()),
        ("bfind.shiftamt.u32 %r0, 0x100;", 23),
    ]);
}

#[test]
fn packed_bytes() {
    expect_values(&[
        ("dp4a.s32.s32 %r0, 0x01ff0203, 0x05040302, 100;", 113),
        ("dp4a.u32.s32 %r0, 0xff, 0xfe, 1000;", 490),
        ("dp2a.hi.s32.s32 %r0, 0x0002ffff, 0x03040000, 10;", 12),
        ("vsub4.s32.s32.s32.sat %r0, 0x807f0005, 0x01ff0102, 0;", 0x807fff03),
        ("vabsdiff4.u32.u32.u32.add %r0, 0x0105, 0x0301, 10;", 16),
    ]);
}

#[test]
fn floats() {
    let bits = f32::to_bits;
    expect_values(&[
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002;", bits(f32::EPSILON * f32::EPSILON)),
        ("fma.rm.f32 %r0, 1.0e-20, -1.0e-20, 1.0;", bits(1f32.next_down())),
        ("add.rp.f32 %r0, 1.0, 1.0e-30;", bits(1f32.next_up())),
        ("div.rn.f32 %r0, 1.0, 3.0;", bits(1.0 / 3.0)),
        ("max.f32 %r0, 0f7FC00000, 2.0;", bits(2.0)),
        ("min.f32 %r0, 0.0, -0.0;", bits(-0.0)),
        ("add.sat.f32 %r0, 1.0, 2.0;", bits(1.0)),
        ("copysign.f32 %r0, -1.0, 2.0;", bits(-2.0)),
        ("ex2.approx.ftz.f32 %r0, 3.0;", bits(8.0)),
        ("lg2.approx.f32 %r0, 8.0;", bits(3.0)),
        ("rsqrt.approx.f32 %r0, 4.0;", bits(0.5)),
        ("sin.approx.f32 %r0, 1.0;", bits(1f64.sin() as f32)),
        ("cos.approx.f32 %r0, 1.0;", bits(1f64.cos() as f32)),
        ("tanh.approx.f32 %r0, 1.0;", bits(1f64.tanh() as f32)),
        ("mul.f64 %d0, 1.5, 3.0; cvt.rn.f32.f64 %r0, %d0;", bits(4.5)),
    ]);
}

/// As f16, 0x3c00 is 1, 0x4000 is 2, 0x4200 is 3, and 0x4500 is 5. As bf16, 0x3f80 is 1 and 0x4000 is 2.
#[test]
fn halves() {
    expect_values(&[
        ("fma.rn.f16x2 %r0, 0x40003c00, 0x40004000, 0x3c003c00;", 0x45004200),
        ("add.bf16x2 %r0, 0x3f804000, 0x3f804000;", 0x40004080),
        ("neg.f16x2 %r0, 0x3c00c000;", 0xbc004000),
        ("{ .reg .f16 a, b; mov.b32 {a, b}, 0x40003c00; add.f16 a, a, b; mov.b32 %r0, {a, b}; }", 0x40004200),
        ("set.gt.u32.f16x2 %r0, 0x40003c00, 0x3c004000;", 0xffff0000),
    ]);
}

#[test]
fn conversions() {
    let bits = f32::to_bits;
    expect_values(&[
        ("cvt.rni.s32.f32 %r0, 2.5;", 2),
        ("cvt.rmi.s32.f32 %r0, -2.5;", -3i32 as u32),
        ("cvt.rzi.u32.f32 %r0, -2.5;", 0),
        ("cvt.rni.sat.s8.f32 %r0, 300.0;", 127),
        ("cvt.rpi.f32.f32 %r0, 2.25;", bits(3.0)),
        ("cvt.s32.s8 %r0, 0x180;", -128i32 as u32),
        ("cvt.sat.u8.s32 %r0, -5;", 0),
        ("cvt.rn.f32.s16 %r0, 0xfffe;", bits(-2.0)),
        ("cvt.rz.f32.u64 %r0, -1;", bits(2f32.powi(64).next_down())),
        ("cvt.rn.f16x2.f32 %r0, 2.0, 1.0;", 0x40003c00),
        ("cvt.rn.bf16x2.f32 %r0, 2.0, 1.0;", 0x40003f80),
        ("cvt.rz.f16.f32 %h0, 1.0e9; cvt.f32.f16 %r0, %h0;", bits(65504.0)),
        ("cvt.rna.tf32.f32 %r0, 0f3F801000;", 0x3f802000),
    ]);
}

#[test]
fn comparisons() {
    let select = "selp.u32 %r0, 1, 0, %p0;";
    expect_lanes(&format!("sub.s32 %r1, %t, 4; setp.lt.s32 %p0, %r1, 2; {select}"), |t| (t < 6).into());
    expect_lanes(&format!("sub.s32 %r1, %t, 4; setp.lt.u32 %p0, %r1, 2; {select}"), |t| (t / 2 == 2).into());
    expect_lanes(&format!("setp.gt.u32 %p1, %t, 3; setp.lt.and.u32 %p0, %t, 9, !%p1; {select}"), |t| {
        (t < 4).into()
    });
    expect_lanes(&format!("setp.ge.s64 %p1, -1, 0; not.pred %p0, %p1; {select}"), |_| 1);
    expect_lanes(&format!("setp.ne.f32 %p0, 0f7FC00000, 1.0; {select}"), |_| 0);
    expect_lanes(&format!("setp.neu.f32 %p0, 0f7FC00000, 1.0; {select}"), |_| 1);
}
