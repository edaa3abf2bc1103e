//! Launches gated MLPs: a dense one, or routed experts.
//!
//! With few tokens the experts' second product sums them, and on CUDA the first chooses them. With more,
//! the pairs of a token and an expert are grouped by expert, so that a tile of them shares its weights.

use candle_core::{Result, bail};

use super::gate::gated;
use super::linear::DeviceLinear;
use super::matmul::{Matmul, takes_integers, takes_tiles};
use super::rounding::with_rounded;
use super::router::DeviceRouting;
use super::weights::WeightStack;
use crate::cpu::{Cpu, Panels};
use crate::gpu::args::{self, JobKind, MatmulMode};
use crate::gpu::driver::THREADS;
use crate::gpu::queue::{DeviceBuffer, Gpu, KernelJob, address_of};
use crate::gpu::storage::DeviceTensor;
use crate::spec::Activation;
use crate::weights::Matrix;

/// Experts in host memory are uploaded in batches of about this many bytes.
const STREAMED_BYTES: usize = 256 << 20;

/// The weights of one MLP, or of a stack of experts.
struct MlpWeights {
    gate: WeightStack,
    up: WeightStack,
    down: WeightStack,
}

impl MlpWeights {
    fn load(gpu: &Gpu, [gate, up, down]: [&[Matrix]; 3]) -> Result<Self> {
        let [gate, up, down] =
            [WeightStack::new(gpu, gate)?, WeightStack::new(gpu, up)?, WeightStack::new(gpu, down)?];
        check_shapes([&gate, &up, &down].map(|stack| (stack.count, stack.rows, stack.cols)))?;
        Ok(Self { gate, up, down })
    }

    fn gpu(&self) -> &Gpu {
        self.gate.gpu()
    }

    fn hidden(&self) -> usize {
        self.gate.rows
    }
}

/// Each shape is a count, rows and columns.
fn check_shapes([gate, up, down]: [(usize, usize, usize); 3]) -> Result<()> {
    if gate != up || down != (up.0, up.2, up.1) {
        bail!("an MLP's matrices do not fit each other");
    }
    Ok(())
}

fn check_input(x: &DeviceTensor, width: usize) -> Result<()> {
    if x.shape().dims2()?.1 != width {
        bail!("an MLP of width {width} was given {:?}", x.shape());
    }
    Ok(())
}

/// `hidden`, rounded now if `down` will want that. The rounding can then share a launch with other work.
fn ready_for(
    down: &WeightStack,
    hidden: &DeviceTensor,
    tokens: usize,
    is_exact: bool,
) -> Result<DeviceTensor> {
    let is_rounded = takes_tiles(down.gpu(), tokens) && takes_integers(down) && !is_exact;
    if is_rounded { with_rounded(hidden) } else { Ok(hidden.clone()) }
}

pub struct DeviceMlp {
    stacks: MlpWeights,
    is_exact: bool,
    /// Caps `gate x`, and `up x` on both sides.
    pub limit: f32,
    /// A gate of one row. The sigmoid of its product with the input scales the output.
    pub output_gate: Option<DeviceLinear>,
}

/// An MLP's activations between its two matmuls.
pub struct MlpActivations<'a> {
    mlp: &'a DeviceMlp,
    hidden: DeviceTensor,
    output_gate: Option<DeviceTensor>,
}

impl DeviceMlp {
    pub fn new(gpu: &Gpu, weights: &[Matrix; 3], is_exact: bool) -> Result<Self> {
        let stacks = MlpWeights::load(gpu, weights.each_ref().map(std::slice::from_ref))?;
        Ok(Self { stacks, is_exact, limit: f32::MAX, output_gate: None })
    }

    pub fn gpu(&self) -> &Gpu {
        self.stacks.gpu()
    }

    /// Runs the gate and up matmul. The MLP runs in two halves, so that each can share a launch with other
    /// work.
    pub fn start(&self, x: &DeviceTensor) -> Result<MlpActivations<'_>> {
        let MlpWeights { gate, up, down } = &self.stacks;
        check_input(x, up.cols)?;
        let (tokens, ..) = x.by_head();
        let hidden = DeviceTensor::empty(self.gpu(), (tokens, up.rows))?;
        let matmul =
            Matmul { gate: Some(gate), limit: self.limit, ..Matmul::dense(up, x, &hidden, self.is_exact) };
        // SAFETY: `x` was checked, and `hidden` was made to fit.
        unsafe { matmul.launch()? };
        let output_gate = self.output_gate.as_ref().map(|gate| gate.forward(x)).transpose()?;
        let hidden = ready_for(down, &hidden, tokens, self.is_exact)?;
        Ok(MlpActivations { mlp: self, hidden, output_gate })
    }
}

impl MlpActivations<'_> {
    pub fn finish(self) -> Result<DeviceTensor> {
        let DeviceMlp { stacks, is_exact, .. } = self.mlp;
        let out = DeviceTensor::empty(stacks.gpu(), (self.hidden.by_head().0, stacks.down.rows))?;
        // SAFETY: both tensors were made to fit.
        unsafe { Matmul::dense(&stacks.down, &self.hidden, &out, *is_exact).launch()? };
        match &self.output_gate {
            Some(gate) => gated(&out, gate, Activation::Sigmoid),
            None => Ok(out),
        }
    }
}

pub struct DeviceExperts {
    stacks: MlpWeights,
    is_exact: bool,
}

impl DeviceExperts {
    pub fn new(gpu: &Gpu, stacks: &[Vec<Matrix>; 3], is_exact: bool) -> Result<Self> {
        Ok(Self { stacks: MlpWeights::load(gpu, stacks.each_ref().map(Vec::as_slice))?, is_exact })
    }

    pub fn gpu(&self) -> &Gpu {
        self.stacks.gpu()
    }

    /// The weighted sum of each token's experts, plus the shared expert's result.
    pub fn forward(
        &self,
        x: &DeviceTensor,
        routing: &DeviceRouting,
        shared: Option<&DeviceMlp>,
        limit: f32,
    ) -> Result<DeviceTensor> {
        let Self { stacks, is_exact } = self;
        let shared = shared.map(|shared| shared.start(x)).transpose()?;
        let mut routed = RoutedForward::new(x, routing, stacks.gate.count, stacks.hidden(), *is_exact)?;
        routed.up(&stacks.gate, &stacks.up, 0, limit)?;
        let shared = shared.map(MlpActivations::finish).transpose()?;
        routed.down(&stacks.down, 0, shared.as_ref())?;
        routed.finish(shared.as_ref())
    }

    /// As [`Self::forward`], for experts in host memory, which are uploaded a batch at a time.
    pub fn stream(
        cpu: &Cpu,
        panels: &[Panels; 3],
        x: &DeviceTensor,
        routing: &DeviceRouting,
        shared: Option<&DeviceMlp>,
        limit: f32,
        is_exact: bool,
    ) -> Result<DeviceTensor> {
        let count = panels[0].count;
        let expert_bytes: usize =
            panels.iter().map(|part| part.rows * part.format.row_bytes(part.cols)).sum();
        let batch = STREAMED_BYTES.div_ceil(expert_bytes);
        check_shapes(panels.each_ref().map(|part| (part.count, part.rows, part.cols)))?;
        let [gate, up, down] = panels;
        let mut routed = RoutedForward::new(x, routing, count, up.rows, is_exact)?;
        if routed.groups.is_none() {
            bail!("experts are streamed for tiles only");
        }
        let upload = |part: &Panels, first: usize| {
            let bytes = part.unpack(cpu, first..count.min(first + batch));
            WeightStack::in_scratch(x.gpu(), part.format, part.rows, part.cols, &bytes)
        };
        for first in (0..count).step_by(batch) {
            routed.up(&upload(gate, first)?, &upload(up, first)?, first, limit)?;
        }
        for first in (0..count).step_by(batch) {
            routed.down(&upload(down, first)?, first, None)?;
        }
        routed.finish(shared.map(|shared| shared.start(x)?.finish()).transpose()?.as_ref())
    }
}

/// Whether each block of the first mat-vec chooses the experts. That saves a launch, but on a GPU of few cores, each
/// core would wait for the choice many times over.
fn matvec_chooses(gpu: &Gpu) -> bool {
    gpu.capabilities().joins_jobs
}

/// The buffers of one step's way through the routed experts.
struct RoutedForward<'a> {
    x: &'a DeviceTensor,
    routing: &'a DeviceRouting,
    /// The pairs grouped by expert, or `None` with few tokens.
    groups: Option<DeviceBuffer>,
    /// The activations, with a row for each pair of a token and an expert.
    hidden: DeviceTensor,
    /// A row for each pair if they are grouped, and otherwise each token's sum.
    results: DeviceTensor,
    is_exact: bool,
}

impl<'a> RoutedForward<'a> {
    fn new(
        x: &'a DeviceTensor,
        routing: &'a DeviceRouting,
        count: usize,
        hidden: usize,
        is_exact: bool,
    ) -> Result<Self> {
        let (tokens, width) = x.shape().dims2()?;
        if tokens != routing.tokens() || count != routing.args.count as usize || x.gpu() != routing.gpu() {
            bail!("a routing is not for these {count} experts and {tokens} tokens");
        }
        let groups = routing.is_grouped().then(|| routing.group_by_expert()).transpose()?;
        if groups.is_none() && !matvec_chooses(x.gpu()) {
            routing.choose();
        }
        let results = if groups.is_some() { routing.pairs() } else { tokens };
        let hidden = DeviceTensor::empty(x.gpu(), (routing.pairs(), hidden))?;
        let results = DeviceTensor::empty(x.gpu(), (results, width))?;
        Ok(Self { x, routing, groups, hidden, results, is_exact })
    }

    /// Makes `matmul` a routed one, whose weights are the experts from `first` on.
    fn routed<'b>(&'b self, mode: MatmulMode, first: usize, matmul: Matmul<'b>) -> Matmul<'b> {
        let extras = args::Matmul {
            route: self.routing.args,
            groups: address_of(self.groups.as_ref()),
            first_expert: first as u32,
            experts: matmul.weights.count as u32,
            ..Default::default()
        };
        Matmul { mode, tokens: self.routing.tokens(), extras, ..matmul }
    }

    /// The weights have one shape, and `hidden`'s width as their rows.
    fn up(&self, gate: &WeightStack, up: &WeightStack, first: usize, limit: f32) -> Result<()> {
        check_input(self.x, up.cols)?;
        let matmul =
            Matmul { gate: Some(gate), limit, ..Matmul::dense(up, self.x, &self.hidden, self.is_exact) };
        let mut matmul = self.routed(MatmulMode::RoutedUp, first, matmul);
        if self.groups.is_none() && matvec_chooses(self.x.gpu()) {
            matmul.extra_reads[0] = Some(self.routing.logits.buffer());
            matmul.extra_writes = self.routing.choice();
        } else {
            matmul.extra_reads = [Some(&self.routing.experts), self.groups.as_ref(), None, None];
        }
        // SAFETY: `x` was checked, and `new` made the rest to fit.
        unsafe { matmul.launch() }
    }

    /// Follows [`Self::up`] for all experts. With few tokens it adds `shared`, which is shaped like `x`.
    fn down(&mut self, down: &WeightStack, first: usize, shared: Option<&DeviceTensor>) -> Result<()> {
        self.hidden = ready_for(down, &self.hidden, self.routing.tokens(), self.is_exact)?;
        let addend = shared.filter(|_| self.groups.is_none()).map(DeviceTensor::buffer);
        let matmul = Matmul::dense(down, &self.hidden, &self.results, self.is_exact);
        let mut matmul = self.routed(MatmulMode::RoutedDown, first, matmul);
        matmul.extras.addend = address_of(addend);
        matmul.extra_reads =
            [Some(&self.routing.experts), Some(&self.routing.weights), self.groups.as_ref(), addend];
        // SAFETY: the weights fit those that `up` checked, and `new` made the buffers to fit.
        unsafe { matmul.launch() }
    }

    fn finish(self, shared: Option<&DeviceTensor>) -> Result<DeviceTensor> {
        if self.groups.is_none() {
            return Ok(self.results);
        }
        let out = DeviceTensor::empty(self.x.gpu(), self.x.shape())?;
        let addend = shared.map(DeviceTensor::buffer);
        let args = args::WeightedSum {
            x: self.results.buffer().address(),
            weights: self.routing.weights.address(),
            addend: address_of(addend),
            out: out.buffer().address(),
            top_k: self.routing.args.top_k,
            width: self.x.by_head().2 as u32,
        };
        let blocks = self.routing.tokens() * self.x.by_head().2.div_ceil(4 * THREADS);
        let job = KernelJob::small(JobKind::WeightedSum, blocks, args);
        let reads = [Some(self.results.buffer()), Some(&self.routing.weights), addend];
        // SAFETY: there is a result and a weight for each pair, and `out` and `shared` are shaped like `x`.
        unsafe { self.x.gpu().job(job, &reads, &[Some(out.buffer())]) };
        Ok(out)
    }
}
