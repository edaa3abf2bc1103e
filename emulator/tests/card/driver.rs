//! Limits, graphs, settings and the C entry points.

use std::fs;
use std::mem::MaybeUninit;

use ruminate_emulator::{Code, Error, Settings, Shape, api};
use serde_json::{Value, json};

use crate::{counting_card, expect_fault, shape};

const THREAD_LOCAL: i32 = 1;
const MAX_DYNAMIC_SHARED: i32 = 8;

#[test]
fn launches_keep_to_a_cards_limits() {
    let mut card = counting_card(Settings::default());
    let function = card.compile("");
    let large = Shape { dynamic_shared: 60_000, ..shape(1, 32) };
    for shape in [shape(0, 32), shape(1, 1025), Shape { grid: [1, 65536, 1], ..shape(1, 32) }, large] {
        assert!(matches!(card.launch(function, shape, 0), Err(Error::Misuse(Code::InvalidValue, _))));
    }
    assert!(card.driver.set_attribute(function, MAX_DYNAMIC_SHARED, 101_376).is_err());
    card.driver.set_attribute(function, MAX_DYNAMIC_SHARED, 60_000).unwrap();
    card.launch(function, large, 0).unwrap();
}

#[test]
fn a_card_fills_up_without_filling_the_host() {
    let mut card = counting_card(Settings { memory: 60 << 30, ..Settings::default() });
    card.input = card.driver.allocate(50 << 30).unwrap();
    card.driver.fill(card.input, 0, 50 << 30, 0).unwrap();
    assert_eq!(card.driver.allocate(10 << 30), Err(Error::Refused(Code::OutOfMemory)));
    let far = "add.u64 %d0, %in, 0x4ffffffc0; red.global.add.u32 [%d0], %t; ld.global.u32 %r0, [%d0]; st.global.u32 [%out], %r0;";
    assert_eq!(card.run(far, 1, 32).unwrap()[..32], Vec::from_iter(0..32));
}

#[test]
fn a_copy_keeps_bytes_unwritten() {
    let mut card = counting_card(Settings::default());
    card.driver.copy(card.input + 4, card.output, 4, 0).unwrap();
    expect_fault(card.run("ld.global.u32 %r0, [%in];", 1, 32), &["unwritten", "offset 4 "]);
}

#[test]
fn a_kernel_may_not_touch_another_card() {
    let mut card = counting_card(Settings { devices: 2, ..Settings::default() });
    let second = card.driver.retain_context(1).unwrap();
    card.driver.set_current_context(second).unwrap();
    expect_fault(card.run("ld.global.u32 %r0, [%in];", 1, 32), &["wrong card"]);
}

#[test]
fn a_graph_runs_only_when_launched_and_keeps_its_addresses() {
    let mut card = counting_card(Settings::default());
    let function = card.compile("atom.global.add.u32 %r0, [%input], 1; st.global.u32 [%out], %r0;");
    let stream = card.driver.create_stream().unwrap();
    card.driver.begin_capture(stream, THREAD_LOCAL).unwrap();
    card.launch(function, shape(1, 1), stream).unwrap();
    let graph = card.driver.end_capture(stream).unwrap();
    for count in 0..2 {
        card.driver.launch_graph(graph, stream).unwrap();
        assert_eq!(card.read_output()[0], count);
    }

    card.driver.begin_capture(stream, THREAD_LOCAL).unwrap();
    assert!(matches!(card.driver.allocate(4), Err(Error::Misuse(Code::CaptureUnsupported, _))));
    assert_eq!(card.driver.end_capture(stream), Err(Error::Refused(Code::CaptureInvalidated)));

    card.driver.free(card.input).unwrap();
    expect_fault(card.driver.launch_graph(graph, stream), &["no live buffer"]);
}

#[test]
fn the_report_counts_traffic() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut card = counting_card(Settings { report: Some(file.path().into()), ..Settings::default() });
    // Both warps of each block read one sector. The store puts two words in each even bank.
    let body = "ld.global.u32 %r0, [%input]; mad.lo.u32 %r1, %t, 4, %own; st.shared.u32 [%r1], 0;";
    card.run(body, 3, 64).unwrap();
    let text = fs::read_to_string(file.path()).unwrap();
    let events: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let names: Vec<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    assert_eq!(names, ["alloc", "alloc", "upload", "launch", "read_back"]);
    let launch = json!({
        "event": "launch", "kernel": "test", "grid": [3, 1, 1], "block": [64, 1, 1], "shared_bytes": 1280,
        "warp_instructions": 6 * 11, "bytes_read": 6 * 128, "block_bytes_read": 3 * 32,
        "distinct_bytes_read": 32, "bank_conflicts": 6, "in_graph": false,
    });
    assert_eq!(events[3], launch);
}

#[test]
fn barriers_are_listed_and_skipped_by_any_place_in_their_chain() {
    let body = "st.shared.u32 [%own], %t;
        .loc 1 40 3
        .loc 1 7 2, function_name name, inlined_at 1 40 3
        bar.sync 0;
        ld.shared.u32 %r0, [tile];";
    let file = tempfile::NamedTempFile::new().unwrap();
    counting_card(Settings { barriers: Some(file.path().into()), ..Settings::default() })
        .run(body, 2, 64)
        .unwrap();
    assert_eq!(fs::read_to_string(file.path()).unwrap(), "/kernels/test.cu:7 < /kernels/test.cu:40\n");

    let without = |place: &str| {
        counting_card(Settings { skip_barrier: Some(place.into()), ..Settings::default() }).run(body, 1, 64)
    };
    expect_fault(without("test.cu:7"), &["race"]);
    expect_fault(without("kernels/test.cu:40"), &["race"]);
    without("est.cu:40").unwrap();
}

/// The only test of the process-wide driver, which it leaves failed.
#[test]
fn after_a_fault_every_call_fails() {
    let mut context = MaybeUninit::uninit();
    let mut address = MaybeUninit::uninit();
    assert_eq!(api::cuCtxSynchronize(), Code::NotInitialized as i32);
    assert_eq!(api::cuInit(0), 0);
    assert_eq!(api::cuMemAlloc_v2(Some(&mut address), 8), Code::InvalidContext as i32);
    assert_eq!(api::cuDevicePrimaryCtxRetain(Some(&mut context), 0), 0);
    // SAFETY: the call succeeded, so it wrote its result.
    assert_eq!(api::cuCtxSetCurrent(unsafe { context.assume_init() }), 0);
    assert_eq!(api::cuMemAlloc_v2(Some(&mut address), 8), 0);
    // SAFETY: the call succeeded, so it wrote its result.
    assert_eq!(api::cuMemsetD8_v2(unsafe { address.assume_init() }, 0, 9), Code::LaunchFailed as i32);
    assert_eq!(api::cuCtxSynchronize(), Code::LaunchFailed as i32);
}
