//! The driver's decisions, on a Metal that only notes its calls.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::api::{CommandError, ResidencySet, Result};
use super::residency::{BEATS, ResidencyState};
use super::*;
use crate::format::Format;
use crate::gpu::Gpu;
use crate::gpu::driver::{JobKind, Kernel, KernelLaunch, LaunchList, ProductKernel};
use crate::gpu::storage::DeviceRows;
use crate::options::KvDtype;
use crate::spec::RowShape;

const GB: usize = 1_000_000_000;
const NORM: Kernel = Kernel::SmallJob(JobKind::Norm);

/// Errors as Macs have logged them.
const WATCHDOG: (isize, &str) =
    (1, "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)");
const NO_MEMORY: (isize, &str) =
    (8, "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)");
const IGNORED: (isize, &str) = (
    4,
    "Ignored (for causing prior/excessive GPU errors) (00000004:kIOGPUCommandBufferCallbackErrorSubmissionsIgnored)",
);

#[derive(Default)]
struct Notes {
    calls: Vec<String>,
    /// For each commit, the first line of the source of each launch's library.
    commits: Vec<Vec<String>>,
    /// The outcomes of the next command buffers.
    errors: VecDeque<Option<(isize, &'static str)>>,
    /// Libraries with this text do not compile.
    bad_source: Option<&'static str>,
    buffers: u64,
}

#[derive(Clone, Default)]
struct FakeMetal(Arc<(Mutex<Notes>, Condvar)>);

impl FakeMetal {
    fn notes(&self) -> std::sync::MutexGuard<'_, Notes> {
        self.0.0.lock().unwrap()
    }

    fn note(&self, call: &str) {
        self.notes().calls.push(call.into());
        self.0.1.notify_all();
    }

    fn take_calls(&self) -> Vec<String> {
        std::mem::take(&mut self.notes().calls)
    }

    fn count(&self, call: &str) -> usize {
        self.notes().calls.iter().filter(|noted| *noted == call).count()
    }

    fn await_call(&self, call: &str) {
        let is_missing = |notes: &mut Notes| !notes.calls.iter().any(|noted| noted == call);
        let (_notes, wait) =
            self.0.1.wait_timeout_while(self.notes(), Duration::from_secs(60), is_missing).unwrap();
        assert!(!wait.timed_out(), "no {call} came");
    }

    fn open(&self) -> (DeviceInfo, Metal<Self>) {
        Metal::new(self.clone(), self.clone(), "fake".into(), 10).unwrap()
    }
}

impl MetalApi for FakeMetal {
    type Buffer = ();
    type Library = String;
    type Pipeline = String;
    type CommandBuffer = Option<(isize, &'static str)>;
    type ResidencySet = Self;

    fn new_library(&self, source: &str) -> Result<String, String> {
        self.note("compile");
        match self.notes().bad_source {
            Some(bad) if source.contains(bad) => Err("a slip\non line 3".into()),
            _ => Ok(source.lines().next().unwrap().into()),
        }
    }

    fn new_pipeline(&self, library: &String, _: &str) -> Result<String, String> {
        Ok(library.clone())
    }

    fn new_buffer(&self, _: usize) -> Option<(DeviceAddress, ())> {
        let mut notes = self.notes();
        notes.buffers += 1;
        Some((notes.buffers << 40, ()))
    }

    fn map(&self, _: &Blob) -> Option<(DeviceAddress, ())> {
        None
    }

    unsafe fn write(&self, (): &(), _: DeviceAddress, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn read(&self, (): &(), _: DeviceAddress, _: &mut [u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn commit(&self, launches: &[(&String, &KernelLaunch)]) -> Result<Self::CommandBuffer> {
        self.note("run");
        let mut notes = self.notes();
        notes.commits.push(launches.iter().map(|(pipeline, _)| (*pipeline).clone()).collect());
        Ok(notes.errors.pop_front().flatten())
    }

    fn wait(&self, error: Self::CommandBuffer) -> Result<(), CommandError> {
        self.note("wait");
        error
            .map_or(Ok(()), |(code, description)| Err(CommandError { code, description: description.into() }))
    }

    fn working_set_bytes(&self) -> usize {
        GB
    }
}

impl ResidencySet for FakeMetal {
    type Buffer = ();

    fn add(&mut self, (): &()) {
        self.note("add");
    }

    fn remove(&mut self, (): &()) {
        self.note("remove");
    }

    fn commit(&mut self) {
        self.note("commit");
    }

    fn request(&mut self) {
        self.note("request");
    }

    fn end(&mut self) {
        self.note("end");
    }
}

fn run(metal: &mut Metal<FakeMetal>, kernels: &[Kernel]) -> Result<()> {
    let launch =
        |&kernel| KernelLaunch { kernel, blocks: 1, shared_bytes: 0, args: vec![], is_concurrent: false };
    let lists = vec![Arc::new(LaunchList::new(kernels.iter().map(launch).collect()))];
    // SAFETY: nothing runs.
    unsafe { metal.run(&Submission { lists, may_become_graph: false, has_cache_copies: false }) }
}

fn matvec(format: Format) -> Kernel {
    Kernel::Product(ProductKernel::MatvecOfOneToken, Some([format; 2]))
}

#[test]
fn a_step_is_committed_in_short_parts_without_waiting() {
    let fake = FakeMetal::default();
    let (_, mut metal) = fake.open();
    run(&mut metal, &[NORM; 70]).unwrap();
    assert_eq!(fake.notes().commits.iter().map(Vec::len).collect::<Vec<_>>(), [32, 32, 6]);
    assert_eq!(fake.count("wait"), 0);
    drop(metal);
    assert_eq!(fake.count("wait"), 3);
}

#[test]
fn a_product_that_does_not_compile_costs_only_its_own_format() {
    let fake = FakeMetal::default();
    fake.notes().bad_source = Some("#define MAIN_FORMAT Q5_K");
    let (_, mut metal) = fake.open();
    for _ in 0..2 {
        run(&mut metal, &[Format::Q4_K, Format::Q5_K, Format::Fp8].map(matvec)).unwrap();
    }
    let libraries = ["#define GATE_FORMAT Q4_K", "#line 1 \"products.metal\"", "#define GATE_FORMAT FP8"];
    assert_eq!(fake.notes().commits, [libraries; 2]);
    assert_eq!(fake.count("compile"), 4);
}

#[test]
fn any_other_kernel_that_does_not_compile_is_named_and_tried_once() {
    let fake = FakeMetal::default();
    fake.notes().bad_source = Some("select_best");
    let (_, mut metal) = fake.open();
    for _ in 0..2 {
        let error = run(&mut metal, &[NORM, Kernel::SelectBest]).unwrap_err().to_string();
        assert!(error.contains("Metal cannot compile select_best: a slip on line 3"), "{error}");
    }
    assert_eq!((fake.count("compile"), fake.count("run")), (2, 0));
    run(&mut metal, &[NORM]).unwrap();
}

#[test]
fn a_failed_step_names_its_fix_and_may_be_run_again() {
    for (error, fix) in [(WATCHDOG, "`--prefill-chunk`"), (NO_MEMORY, "close other programs")] {
        let fake = FakeMetal::default();
        fake.notes().errors = [None, Some(error)].into();
        let (info, mut metal) = fake.open();
        let buffer = metal.allocate(8).unwrap();
        run(&mut metal, &[NORM; 70]).unwrap();
        // SAFETY: it was just allocated.
        unsafe { metal.free(buffer) }.unwrap();
        let message = metal.wait().unwrap_err().to_string();
        assert!(message.contains(error.1) && message.contains(fix), "{message}");
        assert_eq!(info.health.failure(), None);
        run(&mut metal, &[NORM]).and_then(|()| metal.wait()).unwrap();
    }
}

#[test]
fn once_macos_ignores_the_work_the_device_is_lost() {
    let fake = FakeMetal::default();
    fake.notes().errors = [Some(WATCHDOG), Some(IGNORED)].into();
    let (info, mut metal) = fake.open();
    run(&mut metal, &[NORM; 40]).unwrap();
    let message = metal.wait().unwrap_err().to_string();
    assert!(
        ["ignores", "restart ruminate", "`--prefill-chunk`"].iter().all(|part| message.contains(part)),
        "{message}"
    );
    assert_eq!(info.health.failure(), Some(&*message));
    assert!(run(&mut metal, &[NORM]).is_err() && metal.wait().is_err());
    assert_eq!(fake.count("run"), 2);
}

#[test]
fn a_failed_copy_into_the_cache_loses_the_device_and_one_out_of_it_does_not() {
    let fake = FakeMetal::default();
    let (info, metal) = fake.open();
    let gpu = Gpu::new(info, Box::new(metal)).unwrap();
    let rows = DeviceRows::new(&gpu, KvDtype::Auto, RowShape { heads: 1, width: 8 }, 2).unwrap();
    fake.notes().errors = [Some(WATCHDOG), Some(WATCHDOG)].into();
    assert!(DeviceRows::export(&[&rows], 0..5).is_err());
    assert_eq!(gpu.health().failure(), None);

    rows.copy(0..5, 64).unwrap();
    assert!(gpu.upload(&[0u32]).is_err());
    assert!(gpu.health().failure().unwrap().contains("copied cached tokens"));
}

#[test]
fn buffers_are_resident_before_any_work_and_until_it_is_done() {
    let fake = FakeMetal::default();
    let (_, mut metal) = fake.open();
    let buffer = metal.allocate(8).unwrap();
    run(&mut metal, &[NORM]).unwrap();
    // SAFETY: it was just allocated.
    unsafe { metal.free(buffer) }.unwrap();
    let mut calls = fake.take_calls();
    // A heartbeat may come at any time.
    calls.retain(|call| call != "compile" && call != "request");
    assert_eq!(calls, ["add", "commit", "run", "wait", "remove", "commit"]);
}

#[test]
fn memory_stays_wired_for_ten_minutes_after_the_last_work() {
    let fake = FakeMetal::default();
    let mut residency = ResidencyState::new(fake.clone());
    for _ in 0..2 {
        residency.before_work();
        assert_eq!(fake.take_calls(), ["request"]);
        (1..BEATS).for_each(|_| residency.beat());
        residency.before_work();
        fake.take_calls();
        (0..2 * BEATS).for_each(|_| residency.beat());
        assert_eq!(fake.take_calls(), [vec!["request"; 1199], vec!["end"]].concat());
    }
}

#[test]
fn a_thread_wires_a_new_model_and_lets_go_when_the_device_closes() {
    let fake = FakeMetal::default();
    let (_, mut metal) = fake.open();
    metal.allocate(8).unwrap();
    fake.await_call("request");
    drop(metal);
    fake.await_call("end");
}

#[test]
fn the_budget_counts_other_programs_and_buffers_that_are_not_wired_yet() {
    let working_set = 24 * GB;
    let mut budget = MemoryBudget::default();
    assert_eq!(budget.available(working_set, 0, 30 * GB), working_set);
    assert_eq!(budget.available(working_set, 0, 20 * GB), 18 * GB);
    // The host shows the model's 12 GB only once they are wired.
    assert_eq!(budget.available(working_set, 12 * GB, 20 * GB), 6 * GB);
    assert_eq!(budget.available(working_set, 12 * GB, 8 * GB), 6 * GB);
    // Another program has grown.
    assert_eq!(budget.available(working_set, 12 * GB, 3 * GB), 3 * GB);
}
