//! Each check, on a kernel that has the bug. Where there is a fix, the fixed kernel must pass.

use ruminate_emulator::{EmulatorSettings, Error};

use crate::{counting_gpu, expect_fault};

fn run(body: &str, blocks: u32, threads: u32) -> Result<Vec<u32>, Error> {
    counting_gpu(EmulatorSettings::default()).run(body, blocks, threads)
}

/// The kernel passes, and faults once `fix` is taken out.
#[track_caller]
fn expect_fault_without(body: &str, fix: &str, blocks: u32, parts: &[&str]) {
    run(body, blocks, 64).unwrap();
    expect_fault(run(&body.replace(fix, ""), blocks, 64), parts);
}

#[test]
fn shared_races_name_both_source_lines() {
    let body = "st.shared.u32 [%own], 0;
        bar.sync 0;
        .loc 1 10 1
        st.shared.u32 [%own], %t;
        bar.sync 0; // written
        .loc 1 20 1
        xor.b32 %r1, %own, 128;
        ld.shared.u32 %r0, [%r1];
        bar.sync 0; // read
        .loc 1 30 1
        st.shared.u32 [%own], 99;";
    expect_fault_without(body, "bar.sync 0; // written", 2, &["race", "test.cu:10", "test.cu:20"]);
    expect_fault_without(body, "bar.sync 0; // read", 2, &["race", "test.cu:30", "test.cu:20"]);
}

#[test]
fn lanes_of_a_warp_need_a_warp_barrier() {
    let body = "st.shared.u32 [%own], %t; bar.warp.sync -1; xor.b32 %r1, %own, 4; ld.shared.u32 %r0, [%r1];";
    expect_fault_without(body, "bar.warp.sync -1;", 1, &["race"]);
}

#[test]
fn neighbouring_bytes_and_equal_stores_do_not_race() {
    run("mov.u32 %r1, dynamic; add.u32 %r1, %r1, %t; st.shared.u8 [%r1], %t;", 2, 64).unwrap();
    run("st.global.u32 [%output], 7; ld.global.u32 %r0, [%output];", 2, 64).unwrap();
}

#[test]
fn global_races_between_blocks() {
    expect_fault(run("st.global.u32 [%out], %block;", 2, 32), &["race", "another block wrote"]);
    let late_write = "ld.global.u32 %r0, [%in]; setp.eq.u32 %p0, %block, 3; @%p0 st.global.u32 [%in], 999;";
    expect_fault(run(late_write, 4, 32), &["race", "another block read"]);
}

#[test]
fn atomics_race_with_plain_accesses() {
    let body = "setp.eq.u32 %p0, %t, 0;
        @%p0 st.shared.u32 [tile], 0;
        bar.sync 0; // cleared
        red.shared.add.u32 [tile], 1;
        bar.sync 0; // counted
        ld.shared.u32 %r0, [tile];";
    expect_fault_without(body, "bar.sync 0; // cleared", 2, &["race"]);
    expect_fault_without(body, "bar.sync 0; // counted", 2, &["race"]);
}

#[test]
fn the_last_block_may_merge_after_a_fence_and_an_atomic() {
    let body = "mad.wide.u32 %d0, %block, 256, %out;
        st.global.u32 [%d0], %t;
        membar.gl;
        bar.sync 0; // fenced
        setp.eq.u32 %p0, %t, 0;
        @%p0 atom.global.add.u32 %r1, [%input], 1;
        @%p0 st.shared.u32 [tile], %r1;
        bar.sync 0; // drawn
        ld.shared.u32 %r2, [tile];
        setp.ne.u32 %p1, %r2, 1;
        @%p1 ret;
        ld.global.u32 %r3, [%out];
        @%p0 st.global.u32 [%input], 0;";
    for fix in ["membar.gl;", "bar.sync 0; // fenced", "bar.sync 0; // drawn"] {
        expect_fault_without(body, fix, 2, &["race"]);
    }
}

#[test]
fn a_copy_needs_its_wait() {
    let body = "cp.async.ca.shared.global [%own], [%in], 4; cp.async.wait_all; bar.sync 0; ld.shared.u32 %r0, [%own];";
    expect_fault_without(body, "cp.async.wait_all;", 2, &["no wait"]);
    expect_fault(run(&body.replace("wait_all", "commit_group; cp.async.wait_group 1"), 1, 32), &["no wait"]);
}

#[test]
fn unwritten_memory() {
    expect_fault_without(
        "st.global.u32 [%out], 1; ld.global.u32 %r0, [%out];",
        "st.global.u32 [%out], 1;",
        1,
        &["unwritten"],
    );
    expect_fault(run("st.global.u16 [%out], 1; ld.global.u32 %r0, [%out];", 1, 32), &["unwritten"]);
    let first_block_only =
        "setp.eq.u32 %p0, %block, 0; @%p0 st.shared.u32 [%own], 1; ld.shared.u32 %r0, [%own];";
    expect_fault(run(first_block_only, 2, 32), &["unwritten", "block [1, 0, 0]"]);
}

#[test]
fn bad_addresses() {
    for (body, fault) in [
        ("ld.global.u32 %r0, [%in+900];", "out of bounds: lane 31"),
        ("ld.global.u32 %r0, [%in+-4];", "out of bounds: lane 0"),
        ("st.shared.u32 [dynamic+256], 0;", "out of bounds"),
        ("ld.global.v2.u32 {%r0, %r1}, [%in];", "misaligned: lane 1"),
        ("st.global.u32 [tile], 0;", "wrong state space"),
        ("st.global.u32 [%in], 1; ld.global.nc.u32 %r0, [%in];", "stale"),
    ] {
        expect_fault(run(body, 1, 32), &[fault]);
    }
}

#[test]
fn divergence() {
    for (rest, fault) in [
        ("@%p0 bra other; bar.sync 0; ret; other: bar.sync 0;", "divergent barrier"),
        ("@%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1; bar.sync 0;", "divergent warp"),
        ("@%p0 ret; shfl.sync.idx.b32 %r0, %t, 0, 31, -1;", "has exited"),
    ] {
        expect_fault(run(&format!("setp.lt.u32 %p0, %t, 5; {rest}"), 1, 64), &[fault]);
    }
}

#[test]
fn an_unknown_modifier_is_a_fault_when_it_is_reached() {
    expect_fault_without(
        "ret; add.strange.f32 %r0, 1.0, 1.0;",
        "ret;",
        1,
        &["unsupported", "add.strange.f32"],
    );
}
