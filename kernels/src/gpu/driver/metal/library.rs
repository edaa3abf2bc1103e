//! The libraries of `source/metal`. Each is compiled on its own, when one of its kernels is first launched.

use crate::format::Format;
use crate::gpu::driver::Kernel;

macro_rules! source {
    ($name:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/", $name, ".metal"))
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Library {
    /// For a gate's format and the main weights', or for every format.
    Products(Option<[Format; 2]>),
    PageAttention {
        key_width: u32,
        value_width: u32,
    },
    Attention,
    Rows,
    Indexer,
    Selection,
    Hybrid,
}

impl Library {
    /// A kernel that only CUDA has is in none.
    pub fn of(kernel: Kernel) -> Option<Self> {
        use Kernel::*;
        Some(match kernel {
            Product(_, formats) => Self::Products(formats),
            AttendPages { key_width, value_width } => Self::PageAttention { key_width, value_width },
            AttendNarrow | AttendMedium | AttendWide | AttendExact | MergeSplits => Self::Attention,
            SmallJob(_) | GroupByExpert => Self::Rows,
            IndexScores | IndexScoresExact | PoolKeys => Self::Indexer,
            SelectBest => Self::Selection,
            DeltaRecords | DeltaStrips | StreamShares | MixStreams => Self::Hybrid,
            JobsOfOneToken | JobsOfFewTokens | GeneralJobsOfOneToken | GeneralJobsOfFewTokens => return None,
            SmallTiles | LargeTiles | ExpandKeys => return None,
        })
    }

    pub fn source(self) -> String {
        let source = match self {
            Self::Products(_) => source!("products"),
            Self::PageAttention { .. } => source!("page_attention"),
            Self::Attention => source!("attention"),
            Self::Rows => source!("rows"),
            Self::Indexer => source!("indexer"),
            Self::Selection => source!("selection"),
            Self::Hybrid => source!("hybrid"),
        };
        self.definitions() + source
    }

    fn definitions(self) -> String {
        match self {
            Self::Products(Some(formats)) => {
                let [gate, main] = formats.map(|format| format.to_string().to_uppercase());
                format!("#define GATE_FORMAT {gate}\n#define MAIN_FORMAT {main}\n")
            }
            Self::PageAttention { key_width, value_width } => {
                format!("#define PAGE_KEY_WIDTH {key_width}\n#define PAGE_VALUE_WIDTH {value_width}\n")
            }
            _ => String::new(),
        }
    }
}
