//! Runs small kernels on an emulated GPU. Expected values come from the PTX ISA's definitions.

mod arithmetic;
mod checks;
mod driver;
mod memory;
mod warps;

use ruminate_emulator::{EmulatedDriver, EmulatorSettings, Error, Handle, LaunchConfig};

/// Every test kernel starts with this. `%in` and `%out` point at the thread's own word of each buffer.
const PROLOGUE: &str = r#"
.version 8.0
.target sm_80
.file 1 "/kernels/test.cu"
.extern .shared .align 16 .b8 dynamic[];
.const .align 4 .u16 table[4] = {10, 20, 30};
.visible .entry test(.param .align 8 .b8 arguments[16]) {
    .reg .pred %p<4>;
    .reg .b16 %h<4>;
    .reg .b32 %r<16>, %t, %block, %own;
    .reg .b64 %d<4>, %input, %output, %in, %out;
    .shared .align 16 .b8 tile[1024];
    ld.param.v2.u64 {%input, %output}, [arguments];
    mov.u32 %t, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.wide.u32 %in, %t, 4, %input;
    mad.wide.u32 %out, %t, 4, %output;
    mov.u32 %own, tile;
    mad.lo.u32 %own, %t, 4, %own;
"#;
const OUTPUT_WORDS: usize = 128;

struct TestGpu {
    driver: EmulatedDriver,
    input: u64,
    /// The output starts unwritten.
    output: u64,
}

impl TestGpu {
    fn new(settings: EmulatorSettings, input_words: &[u32]) -> Self {
        let mut driver = EmulatedDriver::new(settings).unwrap();
        let context = driver.retain_context(0).unwrap();
        driver.set_current_context(context).unwrap();
        let input = driver.allocate(4 * input_words.len()).unwrap();
        let output = driver.allocate(4 * OUTPUT_WORDS).unwrap();
        driver.upload(input, bytemuck::cast_slice(input_words), 0).unwrap();
        Self { driver, input, output }
    }

    fn compile(&mut self, body: &str) -> Handle {
        let module = self.driver.load_module(&format!("{PROLOGUE}{body}\n}}")).unwrap();
        self.driver.function(module, "test").unwrap()
    }

    fn launch(&mut self, function: Handle, config: LaunchConfig, stream: Handle) -> Result<(), Error> {
        let arguments = [self.input, self.output];
        self.driver.launch(function, config, stream, |_, parameter| {
            parameter.copy_from_slice(bytemuck::cast_slice(&arguments));
            Ok(())
        })
    }

    fn run(&mut self, body: &str, blocks: u32, threads: u32) -> Result<Vec<u32>, Error> {
        let function = self.compile(body);
        self.launch(function, config(blocks, threads), 0)?;
        Ok(self.read_output())
    }

    fn read_output(&mut self) -> Vec<u32> {
        let mut words = vec![0; OUTPUT_WORDS];
        self.driver.read_back(bytemuck::cast_slice_mut(&mut words), self.output, 0).unwrap();
        words
    }
}

fn config(blocks: u32, threads: u32) -> LaunchConfig {
    LaunchConfig { grid: [blocks, 1, 1], block: [threads, 1, 1], dynamic_shared: 256 }
}

/// A GPU whose input holds the numbers from 0 to 255.
fn counting_gpu(settings: EmulatorSettings) -> TestGpu {
    TestGpu::new(settings, &Vec::from_iter(0..256))
}

/// Checks what each lane of a warp leaves in `%r0`.
#[track_caller]
fn expect_lanes(body: &str, wanted: impl Fn(u32) -> u32) {
    let got =
        counting_gpu(EmulatorSettings::default()).run(&format!("{body}\nst.global.u32 [%out], %r0;"), 1, 32);
    assert_eq!(got.unwrap()[..32], Vec::from_iter((0..32).map(wanted)), "{body}");
}

#[track_caller]
fn expect_values(cases: &[(&str, u32)]) {
    for (body, wanted) in cases {
        expect_lanes(body, |_| *wanted);
    }
}

#[track_caller]
fn expect_fault<T: std::fmt::Debug>(outcome: Result<T, Error>, parts: &[&str]) {
    let Err(Error::Fault(message)) = outcome else { panic!("no fault: {outcome:?}") };
    assert!(parts.iter().all(|part| message.contains(part)) && !message.contains('\n'), "{message}");
}
