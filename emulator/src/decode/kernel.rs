//! Decodes whole kernels.

use super::dataflow::dataflow;
use super::instructions;
use super::register_map::RegisterMap;
use super::statement::Statement;
use crate::execute::registers::Predicate;
use crate::execute::{DecodedKernel, Flow, Instruction, action};
use crate::memory::{DeviceMemory, MAX_INSTRUCTIONS};
use crate::ptx::{KernelBody, ParsedKernel, PtxModule};

/// Decodes a kernel, if the module has it. Barriers at the `file:line` in `skip_barrier` are left out.
pub fn decode_kernel(
    module: &PtxModule,
    name: &str,
    skip_barrier: Option<&str>,
) -> Option<Result<DecodedKernel, String>> {
    let parsed = ParsedKernel::parse(module, module.kernel_text(name)?);
    let decoded = parsed.and_then(|parsed| decode(parsed, name, skip_barrier));
    Some(decoded.map_err(|error| format!("in {name}, {error}")))
}

fn decode(parsed: ParsedKernel, name: &str, skip_barrier: Option<&str>) -> Result<DecodedKernel, String> {
    let ParsedKernel { parameters, body, max_threads, required_block } = parsed;
    let count = body.lines.len();
    if count > MAX_INSTRUCTIONS {
        return Err(format!("there are {count} instructions, and the emulator takes {MAX_INSTRUCTIONS}"));
    }
    let register_map = RegisterMap::assign(&body);
    let code = (0..count).map(|pc| instruction(&body, &register_map, pc, skip_barrier)).collect();
    let (dataflow, source_files) = dataflow(&body);
    Ok(DecodedKernel {
        name: name.to_owned(),
        code,
        dataflow,
        source_files,
        variable_count: body.variables.len(),
        source_map: body.source_map,
        register_count: register_map.count(),
        predicate_count: register_map.predicate_count(),
        constants: register_map.constants(),
        parameters,
        shared_arrays: body.shared_arrays,
        local_bytes: body.local_bytes,
        max_threads,
        required_block,
    })
}

fn instruction(
    body: &KernelBody,
    register_map: &RegisterMap,
    pc: usize,
    skip_barrier: Option<&str>,
) -> Instruction {
    let line = &body.lines[pc];
    let guard = line.guard.as_ref().map_or(Some(Predicate::TRUE), |guard| register_map.predicate(guard));
    let Some(guard) = guard else {
        return Instruction { guard: Predicate::TRUE, flow: Flow::Unsupported };
    };
    let statement = Statement { opcode: &line.opcode, operands: &line.operands, register_map, pc };
    let flow = match instructions::decode(&statement) {
        Some(Flow::Barrier(None) | Flow::WarpBarrier { .. })
            if skip_barrier.is_some_and(|source_line| body.source_map.chain_contains(pc, source_line)) =>
        {
            Flow::Plain(action::scalar(|_, _, _| Ok(())))
        }
        Some(flow) => flow,
        None => Flow::Unsupported,
    };
    Instruction { guard, flow }
}

/// One kernel's part in the result of [`decode_all`].
pub struct DecodeSummary {
    pub kernel: String,
    pub instructions: usize,
    /// The source line and text of each instruction that the emulator lacks.
    pub unsupported: Vec<String>,
}

/// Decodes every kernel of a module without running any.
pub fn decode_all(ptx: &str) -> Result<Vec<DecodeSummary>, String> {
    let module = PtxModule::load(ptx, &mut DeviceMemory::default(), 0)?;
    let mut all = Vec::new();
    for kernel in module.kernel_names().filter_map(|name| decode_kernel(&module, name, None)) {
        let DecodedKernel { name, code, source_map, .. } = kernel?;
        let pcs = (0..code.len()).filter(|pc| matches!(code[*pc].flow, Flow::Unsupported));
        let unsupported = pcs.map(|pc| source_map.describe(pc)).collect();
        all.push(DecodeSummary { kernel: name, instructions: code.len(), unsupported });
    }
    Ok(all)
}
