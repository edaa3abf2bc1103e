//! Limits, graphs, settings and the C entry points.

use std::fs;
use std::mem::MaybeUninit;

use ruminate_emulator::{CuResult, EmulatorSettings, Error, LaunchConfig, api};
use serde_json::{Value, json};

use crate::{config, counting_gpu, expect_fault};

const THREAD_LOCAL: i32 = 1;
const MAX_DYNAMIC_SHARED: i32 = 8;

#[test]
fn launches_keep_to_a_devices_limits() {
    let mut gpu = counting_gpu(EmulatorSettings::default());
    let function = gpu.compile("");
    let large = LaunchConfig { dynamic_shared: 60_000, ..config(1, 32) };
    for config in
        [config(0, 32), config(1, 1025), LaunchConfig { grid: [1, 65536, 1], ..config(1, 32) }, large]
    {
        assert!(matches!(gpu.launch(function, config, 0), Err(Error::Misuse(CuResult::InvalidValue, _))));
    }
    assert!(gpu.driver.set_attribute(function, MAX_DYNAMIC_SHARED, 101_376).is_err());
    gpu.driver.set_attribute(function, MAX_DYNAMIC_SHARED, 60_000).unwrap();
    gpu.launch(function, large, 0).unwrap();
}

#[test]
fn a_device_fills_up_without_filling_the_host() {
    let mut gpu = counting_gpu(EmulatorSettings { memory: 60 << 30, ..EmulatorSettings::default() });
    gpu.input = gpu.driver.allocate(50 << 30).unwrap();
    gpu.driver.fill(gpu.input, 0, 50 << 30, 0).unwrap();
    assert_eq!(gpu.driver.allocate(10 << 30), Err(Error::Refused(CuResult::OutOfMemory)));
    let far = "add.u64 %d0, %in, 0x4ffffffc0; red.global.add.u32 [%d0], %t; ld.global.u32 %r0, [%d0]; st.global.u32 [%out], %r0;";
    assert_eq!(gpu.run(far, 1, 32).unwrap()[..32], Vec::from_iter(0..32));
}

#[test]
fn a_copy_keeps_bytes_unwritten() {
    let mut gpu = counting_gpu(EmulatorSettings::default());
    gpu.driver.copy(gpu.input + 4, gpu.output, 4, 0).unwrap();
    expect_fault(gpu.run("ld.global.u32 %r0, [%in];", 1, 32), &["unwritten", "offset 4 "]);
}

#[test]
fn a_kernel_may_not_touch_another_device() {
    let mut gpu = counting_gpu(EmulatorSettings { devices: 2, ..EmulatorSettings::default() });
    let second = gpu.driver.retain_context(1).unwrap();
    gpu.driver.set_current_context(second).unwrap();
    expect_fault(gpu.run("ld.global.u32 %r0, [%in];", 1, 32), &["wrong card"]);
}

#[test]
fn a_graph_runs_only_when_launched_and_keeps_its_addresses() {
    let mut gpu = counting_gpu(EmulatorSettings::default());
    let function = gpu.compile("atom.global.add.u32 %r0, [%input], 1; st.global.u32 [%out], %r0;");
    let stream = gpu.driver.create_stream().unwrap();
    gpu.driver.begin_capture(stream, THREAD_LOCAL).unwrap();
    gpu.launch(function, config(1, 1), stream).unwrap();
    let graph = gpu.driver.end_capture(stream).unwrap();
    for count in 0..2 {
        gpu.driver.launch_graph(graph, stream).unwrap();
        assert_eq!(gpu.read_output()[0], count);
    }

    gpu.driver.begin_capture(stream, THREAD_LOCAL).unwrap();
    assert!(matches!(gpu.driver.allocate(4), Err(Error::Misuse(CuResult::CaptureUnsupported, _))));
    assert_eq!(gpu.driver.end_capture(stream), Err(Error::Refused(CuResult::CaptureInvalidated)));

    gpu.driver.free(gpu.input).unwrap();
    expect_fault(gpu.driver.launch_graph(graph, stream), &["no live buffer"]);
}

#[test]
fn the_report_counts_traffic() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut gpu =
        counting_gpu(EmulatorSettings { report: Some(file.path().into()), ..EmulatorSettings::default() });
    // Both warps of each block read one sector. The store and the load each have two words in each even bank.
    let body = "ld.global.u32 %r0, [%input]; mad.lo.u32 %r1, %t, 4, %own; st.shared.u32 [%r1], 0;
                bar.sync 0; ld.shared.u16 %r0, [%r1];";
    gpu.run(body, 3, 64).unwrap();
    let text = fs::read_to_string(file.path()).unwrap();
    let events: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let names: Vec<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    assert_eq!(names, ["context", "alloc", "alloc", "upload", "launch", "read_back"]);
    let launch = json!({
        "event": "launch", "kernel": "test", "grid": [3, 1, 1], "block": [64, 1, 1], "shared_bytes": 1280,
        "warp_instructions": 6 * 13, "bytes_read": 6 * 128, "block_bytes_read": 3 * 32,
        "distinct_bytes_read": 32, "bank_conflicts": 2 * 6, "in_graph": false,
        "matrix_instructions": 0, "matrix_blocks": 0, "most_loads": 1, "load_rounds": {},
        "barriers": 3, "shared_bytes_read": 6 * 64,
    });
    assert_eq!(events[4], launch);
}

#[test]
fn loads_that_are_issued_before_any_is_used_are_one_round() {
    let rounds = |body: &str| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let settings = EmulatorSettings { report: Some(file.path().into()), ..EmulatorSettings::default() };
        counting_gpu(settings).run(&format!(".loc 1 9 1\n{body}"), 2, 64).unwrap();
        let text = fs::read_to_string(file.path()).unwrap();
        let launch: Value = serde_json::from_str(text.lines().nth(4).unwrap()).unwrap();
        assert_eq!(launch["most_loads"], 2);
        launch["load_rounds"]["test.cu"].as_u64().unwrap()
    };
    let first = "ld.global.u32 %r0, [%in];";
    let second = "ld.u32 %r1, [%in+4];";
    let sum = "add.u32 %r2, %r2, %r1;";
    assert_eq!(rounds(&format!("{first} {second} add.u32 %r2, %r0, 1; {sum}")), 1);
    assert_eq!(rounds(&format!("{first} mov.u32 %r2, %r0; {second} {sum}")), 1);
    assert_eq!(rounds(&format!("{first} add.u32 %r2, %r0, 1; {second} {sum}")), 2);
}

#[test]
fn allocations_take_whole_pages_and_graphs_take_memory() {
    const MIB: usize = 1 << 20;
    let settings = EmulatorSettings { memory: 8 * MIB, graph_node_bytes: MIB, ..EmulatorSettings::default() };
    let mut gpu = counting_gpu(settings);
    let free = gpu.driver.free_memory().unwrap();
    gpu.driver.allocate(2 * MIB + 1).unwrap();
    assert_eq!(gpu.driver.free_memory(), Ok(free - 4 * MIB));

    let function = gpu.compile("");
    let stream = gpu.driver.create_stream().unwrap();
    gpu.driver.begin_capture(stream, THREAD_LOCAL).unwrap();
    for _ in 0..2 {
        gpu.launch(function, config(1, 1), stream).unwrap();
    }
    let graph = gpu.driver.end_capture(stream).unwrap();
    let instance = gpu.driver.instantiate_graph(graph).unwrap();
    assert_eq!(gpu.driver.instantiate_graph(graph), Err(Error::Refused(CuResult::OutOfMemory)));
    gpu.driver.destroy_graph(instance).unwrap();
    assert_eq!(gpu.driver.free_memory(), Ok(free - 4 * MIB));
}

#[test]
fn ptx_that_driver_570_cannot_read_is_refused() {
    let mut gpu = counting_gpu(EmulatorSettings::default());
    gpu.driver.load_module(".version 8.7\n").unwrap();
    assert_eq!(
        gpu.driver.load_module(".version 8.8\n"),
        Err(Error::Refused(CuResult::UnsupportedPtxVersion))
    );
}

#[test]
fn barriers_are_listed_and_skipped_by_any_line_in_their_chain() {
    let body = "st.shared.u32 [%own], %t;
        .loc 1 40 3
        .loc 1 7 2, function_name name, inlined_at 1 40 3
        bar.sync 0;
        ld.shared.u32 %r0, [tile];";
    let file = tempfile::NamedTempFile::new().unwrap();
    counting_gpu(EmulatorSettings { barriers: Some(file.path().into()), ..EmulatorSettings::default() })
        .run(body, 2, 64)
        .unwrap();
    assert_eq!(fs::read_to_string(file.path()).unwrap(), "/kernels/test.cu:7 < /kernels/test.cu:40\n");

    let without = |source_line: &str| {
        counting_gpu(EmulatorSettings {
            skip_barrier: Some(source_line.into()),
            ..EmulatorSettings::default()
        })
        .run(body, 1, 64)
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
    assert_eq!(api::cuCtxSynchronize(), CuResult::NotInitialized as i32);
    assert_eq!(api::cuInit(0), 0);
    assert_eq!(api::cuMemAlloc_v2(Some(&mut address), 8), CuResult::InvalidContext as i32);
    assert_eq!(api::cuDevicePrimaryCtxRetain(Some(&mut context), 0), 0);
    // SAFETY: the call succeeded, so it wrote its result.
    assert_eq!(api::cuCtxSetCurrent(unsafe { context.assume_init() }), 0);
    assert_eq!(api::cuMemAlloc_v2(Some(&mut address), 8), 0);
    // SAFETY: the call succeeded, so it wrote its result.
    assert_eq!(api::cuMemsetD8_v2(unsafe { address.assume_init() }, 0, 9), CuResult::LaunchFailed as i32);
    assert_eq!(api::cuCtxSynchronize(), CuResult::LaunchFailed as i32);
}
