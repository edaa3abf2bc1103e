//! A model's sizes and settings, under the names that `config.json` uses. GGUF metadata is
//! translated into the same.

mod hybrid;
mod unsupported;

use ruminate_kernels::StateShape;
use serde::Deserialize;
use serde_json::{Map, Value};

/// The limit on every size: above any real one, and low enough that products of sizes cannot overflow.
pub const MAX_SIZE: usize = 1 << 20;
const MAX_STREAMS: usize = 4;

/// A size that the file does not give is zero.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: Option<f32>,
    pub tie_word_embeddings: bool,
    pub use_qk_norm: bool,
    pub swiglu_limit: Option<f32>,

    layer_types: Option<Vec<String>>,
    full_attention_interval: Option<usize>,
    /// Whether each layer is recurrent, by the two settings above. The list is empty unless the model is a hybrid.
    #[serde(skip)]
    recurrent_layers: Vec<bool>,
    pub linear_num_key_heads: usize,
    pub linear_num_value_heads: usize,
    pub linear_key_head_dim: usize,
    pub linear_value_head_dim: usize,
    pub linear_conv_kernel_dim: usize,
    pub linear_lower_bound: Option<f32>,
    /// Whether a converter has reordered the value heads, so that they take the key heads in turn.
    #[serde(skip)]
    pub has_tiled_value_heads: bool,

    pub hc_mult: usize,
    pub hc_sinkhorn_iters: usize,
    pub hc_eps: Option<f32>,

    pub rotary_dim: usize,
    pub rope_interleave: Option<bool>,
    pub rope_parameters: RopeParameters,
    pub no_rope_layers: Option<Vec<u8>>,
    pub no_rope_layer_interval: Option<usize>,

    pub q_lora_rank: usize,
    pub kv_lora_rank: usize,
    pub qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,

    pub index_n_heads: usize,
    pub index_head_dim: usize,
    pub index_topk: usize,
    pub index_kpool: usize,
    pub indexer_types: Option<Vec<String>>,
    pub index_topk_pattern: Option<String>,
    pub index_topk_freq: Option<usize>,
    pub index_skip_topk_offset: Option<usize>,

    pub n_routed_experts: usize,
    pub n_shared_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    pub shared_expert_intermediate_size: usize,
    pub first_k_dense_replace: Option<usize>,
    pub mlp_layer_types: Option<Vec<String>>,
    pub mlp_only_layers: Vec<usize>,
    pub decoder_sparse_step: Option<usize>,
    pub norm_topk_prob: Option<bool>,
    pub routed_scaling_factor: Option<f32>,
    pub scoring_func: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct RopeParameters {
    pub rope_theta: Option<f64>,
    pub partial_rotary_factor: Option<f64>,
    pub rope_type: Option<String>,
    pub factor: Option<f64>,
    pub original_max_position_embeddings: Option<f64>,
    pub attention_factor: Option<f64>,
    pub beta_fast: Option<f64>,
    pub beta_slow: Option<f64>,
    pub mscale: Option<f64>,
    pub mscale_all_dim: Option<f64>,
    pub truncate: Option<bool>,
    /// How many pairs go by a token's time, its row and its column. Without these, all go by its time.
    pub mrope_section: Vec<usize>,
    pub mrope_interleaved: bool,
}

impl Config {
    /// The error names a setting that is malformed, or that would be ignored if we went on.
    pub fn parse(mut json: Map<String, Value>, is_hybrid: bool) -> Result<Self, String> {
        json.retain(|_, value| !value.is_null());
        convert_whole_floats(&mut json);
        gather_rope_parameters(&mut json);
        if is_hybrid {
            hybrid::normalize(&mut json);
        } else {
            hybrid::refuse_in_non_hybrid(&mut json)?;
        }
        for alias in ["num_experts", "num_local_experts"] {
            if let Some(count) = json.remove(alias) {
                json.insert("n_routed_experts".into(), count);
            }
        }
        let json = Value::Object(json);
        unsupported::refuse(&json)?;
        let mut config =
            Self::deserialize(&json).map_err(|error| format!("a setting is malformed: {error}"))?;
        config.check_sizes(is_hybrid)?;
        if is_hybrid {
            config.recurrent_layers = hybrid::recurrent_layers(
                config.layer_types.as_deref(),
                config.full_attention_interval,
                config.num_hidden_layers,
            )?;
        }
        config.fill_defaults();
        Ok(config)
    }

    fn fill_defaults(&mut self) {
        if self.num_key_value_heads == 0 {
            self.num_key_value_heads = self.num_attention_heads;
        }
        if self.head_dim == 0 {
            self.head_dim = self.hidden_size / self.num_attention_heads;
        }
        if self.max_position_embeddings == 0 {
            self.max_position_embeddings = 4096;
        }
        // Publishers tell users to add YaRN to a config and leave its stated length alone.
        let rope = &self.rope_parameters;
        if rope.is_yarn()
            && let Some(factor) = rope.factor
            && let Some(original) = rope.original_max_position_embeddings
        {
            self.max_position_embeddings = self.max_position_embeddings.max((factor * original) as usize);
        }
    }

    pub fn eps(&self) -> f32 {
        self.rms_norm_eps.unwrap_or(1e-5)
    }

    /// A draft layer is never recurrent.
    pub fn is_recurrent(&self, layer: usize) -> bool {
        self.recurrent_layers.get(layer) == Some(&true)
    }

    /// The shape of each recurrent layer's state.
    pub fn state_shape(&self) -> StateShape {
        StateShape {
            key_heads: self.linear_num_key_heads,
            value_heads: self.linear_num_value_heads,
            key_width: self.linear_key_head_dim,
            value_width: self.linear_value_head_dim,
            taps: self.linear_conv_kernel_dim,
        }
    }

    /// Whether an indexer picks pools of tokens.
    pub fn pools_keys(&self) -> bool {
        self.index_kpool > 1
    }

    fn check_sizes(&self, is_hybrid: bool) -> Result<(), String> {
        macro_rules! within {
            ($min:literal: $($name:ident)*) => {$(
                if !($min..=MAX_SIZE).contains(&self.$name) {
                    return Err(format!("`{}` is missing or absurd ({})", stringify!($name), self.$name));
                }
            )*};
        }
        within!(1: vocab_size hidden_size num_hidden_layers num_attention_heads);
        within!(0: intermediate_size num_key_value_heads head_dim rotary_dim q_lora_rank kv_lora_rank);
        within!(0: qk_nope_head_dim qk_rope_head_dim v_head_dim index_n_heads index_head_dim index_topk);
        within!(0: n_routed_experts n_shared_experts moe_intermediate_size shared_expert_intermediate_size);
        within!(0: index_kpool hc_sinkhorn_iters);
        if self.hc_mult > MAX_STREAMS {
            return Err(format!(
                "`hc_mult` is {}, but at most {MAX_STREAMS} streams are supported",
                self.hc_mult
            ));
        }
        if is_hybrid {
            within!(1: linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim);
            within!(1: linear_conv_kernel_dim);
            self.state_shape().check().map_err(|error| format!("{error}; check the `linear_` settings"))?;
        }
        if let Some(limit) = self.swiglu_limit.filter(|&limit| limit <= 0.0) {
            return Err(format!("`swiglu_limit` is {limit}, but must be above zero"));
        }
        if self.n_routed_experts > 0 && !(1..=self.n_routed_experts).contains(&self.num_experts_per_tok) {
            return Err(format!(
                "{} of {} experts cannot be chosen; check `num_experts_per_tok`",
                self.num_experts_per_tok, self.n_routed_experts
            ));
        }
        if !self.num_attention_heads.is_multiple_of(self.num_key_value_heads.max(1)) {
            return Err(format!(
                "{} heads cannot share {} KV heads",
                self.num_attention_heads, self.num_key_value_heads
            ));
        }
        Ok(())
    }
}

impl RopeParameters {
    pub fn has_three_axes(&self) -> bool {
        self.mrope_section.iter().skip(1).any(|&pairs| pairs > 0)
    }

    pub fn is_yarn(&self) -> bool {
        self.rope_type.as_deref() == Some("yarn")
    }
}

/// Older configs spread the RoPE settings over the top level and `rope_scaling`.
fn gather_rope_parameters(json: &mut Map<String, Value>) {
    let mut rope = Map::new();
    for key in ["rope_theta", "partial_rotary_factor"] {
        rope.extend(json.remove_entry(key));
    }
    for key in ["rope_parameters", "rope_scaling"] {
        if let Some(Value::Object(group)) = json.remove(key) {
            let named = group
                .into_iter()
                .map(|(key, value)| (if key == "type" { "rope_type".into() } else { key }, value));
            rope.extend(named.filter(|(_, value)| !value.is_null()));
        }
    }
    json.insert("rope_parameters".into(), rope.into());
}

/// Some tools write every number with a decimal point.
fn convert_whole_floats(json: &mut Map<String, Value>) {
    for value in json.values_mut().filter(|value| value.is_f64()) {
        let whole = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15);
        if let Some(whole) = whole {
            *value = (whole as i64).into();
        }
    }
}
