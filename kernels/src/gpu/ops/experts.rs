//! Launches gated MLPs: a dense one, or routed experts.
//!
//! With few tokens, the experts' first product chooses the experts itself and the second sums them. With more,
//! the pairs of a token and an expert are grouped by expert, so that a tile of them shares its weights.

use std::ops::Range;

use candle_core::{Result, bail};

use super::gate::gated;
use super::matmul::{DeviceLinear, FEW_TOKENS, Matmul, WeightStack};
use super::router::DeviceRouting;
use crate::cpu::{Cpu, Panels};
use crate::gpu::args::{self, JobKind, MatmulMode};
use crate::gpu::queue::{DeviceBuffer, Gpu, KernelJob, address_of};
use crate::gpu::storage::DeviceTensor;
use crate::spec::OutputGate;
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
    fn new([gate, up, down]: [WeightStack; 3]) -> Result<Self> {
        let shape = |stack: &WeightStack| (stack.count, stack.rows, stack.cols);
        if shape(&gate) != shape(&up) || shape(&down) != (up.count, up.cols, up.rows) {
            bail!("an MLP's matrices do not fit each other");
        }
        Ok(Self { gate, up, down })
    }

    fn load(gpu: &Gpu, [gate, up, down]: [&[Matrix]; 3]) -> Result<Self> {
        Self::new([WeightStack::new(gpu, gate)?, WeightStack::new(gpu, up)?, WeightStack::new(gpu, down)?])
    }

    fn gpu(&self) -> &Gpu {
        self.gate.gpu()
    }

    fn hidden(&self) -> usize {
        self.gate.rows
    }

    fn check(&self, x: &DeviceTensor) -> Result<()> {
        if x.shape().dims2()?.1 != self.gate.cols {
            bail!("an MLP of width {} was given {:?}", self.gate.cols, x.shape());
        }
        Ok(())
    }

    fn up_matmul<'a>(
        &'a self,
        x: &'a DeviceTensor,
        hidden: &'a DeviceTensor,
        limit: f32,
        is_exact: bool,
    ) -> Matmul<'a> {
        Matmul { gate: Some(&self.gate), limit, ..Matmul::dense(&self.up, x, hidden, is_exact) }
    }

    fn down_matmul<'a>(
        &'a self,
        hidden: &'a DeviceTensor,
        out: &'a DeviceTensor,
        is_exact: bool,
    ) -> Matmul<'a> {
        Matmul::dense(&self.down, hidden, out, is_exact)
    }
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
        self.stacks.check(x)?;
        let hidden = DeviceTensor::empty(self.gpu(), (x.by_head().0, self.stacks.hidden()))?;
        // SAFETY: `x` was checked, and `hidden` was made to fit.
        unsafe { self.stacks.up_matmul(x, &hidden, self.limit, self.is_exact).launch() };
        let output_gate = self.output_gate.as_ref().map(|gate| gate.forward(x, None)).transpose()?;
        Ok(MlpActivations { mlp: self, hidden, output_gate })
    }
}

impl MlpActivations<'_> {
    pub fn finish(self) -> Result<DeviceTensor> {
        let DeviceMlp { stacks, is_exact, .. } = self.mlp;
        let out = DeviceTensor::empty(stacks.gpu(), (self.hidden.by_head().0, stacks.down.rows))?;
        // SAFETY: both tensors were made to fit.
        unsafe { stacks.down_matmul(&self.hidden, &out, *is_exact).launch() };
        match &self.output_gate {
            Some(gate) => gated(&out, gate, OutputGate::Sigmoid),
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
        let routed = RoutedForward::new(x, routing, stacks.gate.count, stacks.hidden(), *is_exact)?;
        routed.up(stacks, 0, limit)?;
        let shared = shared.map(MlpActivations::finish).transpose()?;
        routed.down(stacks, 0, shared.as_ref());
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
        let routed = RoutedForward::new(x, routing, count, panels[0].rows, is_exact)?;
        if routed.groups.is_none() {
            bail!("experts are streamed for more than {FEW_TOKENS} tokens only");
        }
        let upload = |part: &Panels, experts: Range<usize>| {
            WeightStack::in_scratch(x.gpu(), part.format, part.rows, part.cols, &part.unpack(cpu, experts))
        };
        for first in (0..count).step_by(batch) {
            let [gate, up, down] =
                panels.each_ref().map(|part| upload(part, first..count.min(first + batch)));
            let stacks = MlpWeights::new([gate?, up?, down?])?;
            routed.up(&stacks, first, limit)?;
            routed.down(&stacks, first, None);
        }
        routed.finish(shared.map(|shared| shared.start(x)?.finish()).transpose()?.as_ref())
    }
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
        let groups = (tokens > FEW_TOKENS).then(|| routing.group_by_expert()).transpose()?;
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

    fn up(&self, stacks: &MlpWeights, first: usize, limit: f32) -> Result<()> {
        stacks.check(self.x)?;
        let mut matmul = self.routed(
            MatmulMode::RoutedUp,
            first,
            stacks.up_matmul(self.x, &self.hidden, limit, self.is_exact),
        );
        matmul.extra_reads = [Some(self.routing.logits.buffer()), self.groups.as_ref(), None, None];
        matmul.extra_writes = self.routing.choice();
        // SAFETY: `x` was checked, and `new` made the rest to fit.
        unsafe { matmul.launch() };
        Ok(())
    }

    /// Follows [`Self::up`] with the same `stacks`. With few tokens it adds `shared`, which is shaped like `x`.
    fn down(&self, stacks: &MlpWeights, first: usize, shared: Option<&DeviceTensor>) {
        let addend = shared.filter(|_| self.groups.is_none()).map(DeviceTensor::buffer);
        let mut matmul = self.routed(
            MatmulMode::RoutedDown,
            first,
            stacks.down_matmul(&self.hidden, &self.results, self.is_exact),
        );
        matmul.extras.addend = address_of(addend);
        matmul.extra_reads =
            [Some(&self.routing.experts), Some(&self.routing.weights), self.groups.as_ref(), addend];
        // SAFETY: `up` checked the stacks, and `new` made the buffers to fit.
        unsafe { matmul.launch() };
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
        let job = KernelJob::small(JobKind::WeightedSum, self.routing.tokens(), args);
        let reads = [Some(self.results.buffer()), Some(&self.routing.weights), addend];
        // SAFETY: there is a result and a weight for each pair, and `out` and `shared` are shaped like `x`.
        unsafe { self.x.gpu().job(job, &reads, &[Some(out.buffer())]) };
        Ok(out)
    }
}
