//! Reads a GGUF header. candle's reader is not used because one IQ4 or MXFP4 tensor fails it.
//!
//! Invariant: no count in the file is trusted; memory grows only as bytes are really read.

use ruminate_kernels::Format;
use serde_json::{Map, Value};

/// The limit on array elements in all of the metadata; a large vocabulary with its merges has under a million.
const MAX_ELEMENTS: usize = 8 << 20;
const MAX_STRING: usize = 16 << 20;
const MAX_DIMS: usize = 4;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum HeaderError {
    #[error("the file ends inside its header, or the header claims absurd sizes; download it again")]
    Truncated,
    #[error("{0}")]
    Invalid(String),
}

use HeaderError::{Invalid, Truncated};

pub struct TensorInfo {
    pub name: String,
    /// The dimensions, outermost first: the reverse of the file's order.
    pub dims: Vec<usize>,
    /// The format, or the name of a type that is not supported.
    pub format: Result<Format, String>,
    /// The data's offset from the start of the file.
    pub start: usize,
    /// The data's length in bytes, which is zero for a type that is not supported.
    pub len: usize,
}

pub struct GgufHeader {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<TensorInfo>,
}

/// `bytes` need only reach the end of the header.
pub fn parse(bytes: &[u8]) -> Result<GgufHeader, HeaderError> {
    let mut reader = HeaderReader { rest: bytes, elements: 0 };
    if reader.take()? != *b"GGUF" {
        return Err(Invalid("this is not a GGUF file; give a .gguf file or a checkpoint's folder".into()));
    }
    let version = reader.u32()?;
    if !(2..=3).contains(&version) {
        return Err(Invalid(format!(
            "GGUF version {version} is not supported; use a little-endian file of version 2 or 3"
        )));
    }
    let tensor_count = reader.count()?;
    let key_count = reader.count()?;
    let mut metadata = Map::new();
    for _ in 0..key_count {
        let key = reader.string()?;
        let kind = reader.u32()?;
        metadata.insert(key, reader.value(kind)?);
    }
    let mut tensors = (0..tensor_count).map(|_| reader.tensor()).collect::<Result<Vec<_>, _>>()?;
    let alignment = metadata.get("general.alignment").and_then(Value::as_u64).unwrap_or(32) as usize;
    if !alignment.is_power_of_two() || !(4..=1 << 24).contains(&alignment) {
        return Err(Invalid(format!("the alignment {alignment} is absurd")));
    }
    let data_start = (bytes.len() - reader.rest.len()).next_multiple_of(alignment);
    for tensor in &mut tensors {
        let start = tensor.start.checked_add(data_start).filter(|start| start.is_multiple_of(4));
        tensor.start =
            start.ok_or_else(|| Invalid(format!("tensor {:?} has an absurd offset", tensor.name)))?;
    }
    Ok(GgufHeader { metadata, tensors })
}

struct HeaderReader<'a> {
    rest: &'a [u8],
    elements: usize,
}

impl HeaderReader<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], HeaderError> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Result<u32, HeaderError> {
        self.take().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize, HeaderError> {
        usize::try_from(u64::from_le_bytes(self.take()?)).map_err(|_| Truncated)
    }

    fn count(&mut self) -> Result<usize, HeaderError> {
        let count = self.size()?;
        self.elements = self.elements.saturating_add(count);
        if self.elements > MAX_ELEMENTS {
            let cause = format!("the header claims an absurd {count} entries; download the file again");
            return Err(Invalid(cause));
        }
        Ok(count)
    }

    fn string(&mut self) -> Result<String, HeaderError> {
        let len = self.size()?;
        if len > MAX_STRING {
            return Err(Truncated);
        }
        Ok(String::from_utf8_lossy(self.rest.split_off(..len).ok_or(Truncated)?).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value, HeaderError> {
        const ARRAY: u32 = 9;
        Ok(match kind {
            0 => u8::from_le_bytes(self.take()?).into(),
            1 => i8::from_le_bytes(self.take()?).into(),
            2 => u16::from_le_bytes(self.take()?).into(),
            3 => i16::from_le_bytes(self.take()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.take()?).into(),
            6 => f32::from_le_bytes(self.take()?).into(),
            7 => (self.take()? != [0]).into(),
            8 => self.string()?.into(),
            ARRAY => {
                let kind = self.u32()?;
                let count = self.count()?;
                if kind == ARRAY {
                    return Err(Invalid("arrays of arrays are not supported".into()));
                }
                (0..count).map(|_| self.value(kind)).collect::<Result<_, _>>()?
            }
            10 => u64::from_le_bytes(self.take()?).into(),
            11 => i64::from_le_bytes(self.take()?).into(),
            12 => f64::from_le_bytes(self.take()?).into(),
            _ => {
                return Err(Invalid(format!(
                    "the header has a value of unknown type {kind}; download the file again"
                )));
            }
        })
    }

    fn tensor(&mut self) -> Result<TensorInfo, HeaderError> {
        let name = self.string()?;
        let rank = self.u32()? as usize;
        let absurd = || Invalid(format!("tensor {name:?} has an absurd shape; download the file again"));
        if !(1..=MAX_DIMS).contains(&rank) {
            return Err(absurd());
        }
        let mut dims = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>, _>>()?;
        let format = format(self.u32()?);
        let start = self.size()?;
        let cols = dims[0];
        dims.reverse();
        let elements = dims.iter().try_fold(1usize, |product, &dim| product.checked_mul(dim));
        let elements = elements.filter(|elements| (1..1 << 48).contains(elements)).ok_or_else(absurd)?;
        let len = match format {
            Ok(format) if format.fits(cols) => elements / cols * format.row_bytes(cols),
            Ok(_) => return Err(absurd()),
            Err(_) => 0,
        };
        Ok(TensorInfo { name, dims, format, start, len })
    }
}

fn format(id: u32) -> Result<Format, String> {
    use Format::*;
    let unsupported = match id {
        0 => return Ok(F32),
        1 => return Ok(F16),
        2 => return Ok(Q4_0),
        3 => return Ok(Q4_1),
        6 => return Ok(Q5_0),
        7 => return Ok(Q5_1),
        8 => return Ok(Q8_0),
        10..=14 => return Ok([Q2_K, Q3_K, Q4_K, Q5_K, Q6_K][id as usize - 10]),
        16..=23 => {
            return Ok([IQ2_XXS, IQ2_XS, IQ3_XXS, IQ1_S, IQ4_NL, IQ3_S, IQ2_S, IQ4_XS][id as usize - 16]);
        }
        29 => return Ok(IQ1_M),
        30 => return Ok(BF16),
        34 => return Ok(TQ1_0),
        35 => return Ok(TQ2_0),
        39 => return Ok(MXFP4),
        9 => "Q8_1",
        15 => "Q8_K",
        24..=28 => ["I8", "I16", "I32", "I64", "F64"][id as usize - 24],
        40 => "NVFP4",
        41 => "Q1_0",
        133..=399 => return Err(format!("number {id}, probably one of ik_llama.cpp's own")),
        _ => return Err(format!("number {id}")),
    };
    Err(unsupported.into())
}
