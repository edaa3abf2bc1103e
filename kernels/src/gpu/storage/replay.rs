//! Records a decode step's pass once, and replays it for the later steps of its shape.
//!
//! Invariant: a replay's launches are those that the pass would have recorded, but for the choice of scratch buffers.
//! The key has the step's shape and the addresses of its inputs. An op learns anything else about a step only by
//! asking a [`DeviceStep`], which narrows its limits to the steps that would get the same answer.

use super::step::DeviceStep;
use super::tensor::DeviceTensor;
use crate::gpu::driver::FastPath;
use crate::gpu::queue::{Gpu, ReplayKey, ReplayOutput};

pub struct DevicePass<'a> {
    step: &'a DeviceStep,
    key: ReplayKey,
}

/// A recording, which is given up if this is dropped unfinished.
pub struct PassRecording<'a>(&'a DevicePass<'a>);

impl<'a> DevicePass<'a> {
    /// `owners` names the weights and the cache that the pass uses. Gives `None` for a step that is not replayed.
    pub fn new(step: &'a DeviceStep, owners: &[u64], input: &DeviceTensor) -> Option<Self> {
        let gpu = step.gpu();
        let mut key = step.decode_shape().filter(|_| gpu.uses(FastPath::Graphs) && input.gpu() == gpu)?;
        key.push(input.rows().address);
        key.extend(input.shape().dims().iter().map(|&dim| dim as u64));
        key.extend(owners);
        Some(Self { step, key })
    }

    /// Queues the pass and gives its outputs, if it has been recorded.
    pub fn replay(&self) -> Option<Vec<DeviceTensor>> {
        let outputs = self.gpu().replay(&self.key, |limits| self.step.is_within(limits))?;
        Some(outputs.into_iter().map(|(buffer, layout)| DeviceTensor::in_buffer(buffer, layout)).collect())
    }

    pub fn record(&self) -> PassRecording<'_> {
        self.gpu().begin_recording();
        PassRecording(self)
    }

    fn gpu(&self) -> &Gpu {
        self.step.gpu()
    }
}

impl PassRecording<'_> {
    /// Gives the outputs as a replay will.
    pub fn finish(self, outputs: Vec<DeviceTensor>) -> Vec<DeviceTensor> {
        let pass = self.0;
        let describe = |tensor: &DeviceTensor| ReplayOutput {
            address: tensor.buffer().address(),
            len: tensor.buffer().len(),
            layout: tensor.layout().clone(),
        };
        pass.gpu().end_recording(
            pass.key.clone(),
            pass.step.limits(),
            outputs.iter().map(describe).collect(),
        );
        outputs.iter().map(|tensor| tensor.with_product_input(None)).collect()
    }
}

impl Drop for PassRecording<'_> {
    fn drop(&mut self) {
        self.0.gpu().cancel_recording();
    }
}
