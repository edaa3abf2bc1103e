//! Loading models: each architecture against its reference, and the files that models come in.

mod bad_files;
mod file_variants;
mod hybrid_files;
mod ollama;
mod overwritten_weights;
mod quantized_copies;
mod references;
mod sampling_defaults;
mod tensor_layouts;
