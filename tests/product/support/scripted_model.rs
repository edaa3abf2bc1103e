//! A one-layer model that says a given text, so that the text passes through the whole server.
//!
//! The MLP has a neuron for each token of the script, which names the next. Wherever a token would come a
//! second time, a cue is put in first: a hidden control token. Attention finds the last cue, and each neuron
//! fires on one pair of cue and token. A grammar forbids cues, so under one no token may come twice.

use std::collections::HashMap;
use std::fs;
use std::ops::Deref;
use std::path::Path;

use candle_core::{Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::files::{path_str, read_json};
use super::server::Server;

/// The name for a format that is not built in: a model's own template, with Qwen3.5's syntax of calls.
pub const FUNCTION_FORMAT: &str = "function";
const FUNCTION_TEMPLATE: &str = "{% if tools %}{{ tools | tojson }}<tool_call><function=NAME>{% endif %}\
    {% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}\
    {% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
    <|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}";
const CONTROL_TOKENS: [&str; 5] = ["<|im_start|>", "<|im_end|>", "]~!b[", "]~b]", "[e~["];
const SHOWN_TOKENS: [&str; 2] = ["<minimax:tool_call>", "</minimax:tool_call>"];

const WIDTH: usize = 256;
const HEAD: usize = 64;
const NEURONS: usize = 128;
/// The hidden state: a constant, then which token this is, which cue came last, and which token is next.
const TOKEN_AT: usize = 1;
const CUE_AT: usize = 96;
const NEXT_AT: usize = 160;

/// A server on a scripted model, with the folder that holds the model.
pub struct ScriptedServer {
    server: Server,
    _folder: TempDir,
}

impl Deref for ScriptedServer {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

/// A server in this chat format, whose model says `script` and ends its turn. Markers in the script are
/// their own tokens, and `¦` cuts the rest into tokens, so `</th¦ink>` is spelled.
pub fn serve_script(script: &str, format: &str) -> ScriptedServer {
    serve_script_with(script, format, &[])
}

pub fn stop_marker(format: &str) -> &'static str {
    match format {
        "qwen3" | "qwen3.5" | "qwen3.6" | "smollm3" | "chatml" | FUNCTION_FORMAT => "<|im_end|>",
        "minimax-m2" => "[e~[",
        _ => "<|observation|>",
    }
}

pub fn serve_script_with(script: &str, format: &str, flags: &[&str]) -> ScriptedServer {
    let stop = stop_marker(format);
    let folder = TempDir::new().unwrap();
    write_model(&format!("{script}{stop}"), folder.path());
    let template = folder.path().join("own.jinja");
    fs::write(&template, FUNCTION_TEMPLATE).unwrap();
    let format = if format == FUNCTION_FORMAT { path_str(&template) } else { format };
    let model = ["--model", path_str(folder.path()), "--dtype", "f32", "--chat-template", format];
    ScriptedServer { server: Server::start(&[&model, flags].concat()), _folder: folder }
}

/// The demo's tokenizer, as it gains tokens.
struct Vocabulary(Value);

impl Vocabulary {
    fn added(&self) -> &[Value] {
        self.0["added_tokens"].as_array().unwrap()
    }

    fn size(&self) -> usize {
        self.0["model"]["vocab"].as_object().unwrap().len() + self.added().len()
    }

    fn add(&mut self, content: &str, is_control: bool) -> usize {
        let id = self.size();
        let token = json!({"id": id, "content": content, "special": is_control});
        self.0["added_tokens"].as_array_mut().unwrap().push(token);
        id
    }

    /// The id and length of the added token that `text` starts with.
    fn marker(&self, text: &str) -> Option<(usize, usize)> {
        self.added().iter().find_map(|token| {
            let content = token["content"].as_str().filter(|content| text.starts_with(content))?;
            Some((token["id"].as_u64()? as usize, content.len()))
        })
    }

    fn ordinary(&mut self, piece: &str) -> usize {
        // Byte-level BPE moves the bytes that do not print past 255, in their order.
        let prints = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..);
        let moved = |byte: u8| 256 + (0..byte).filter(|byte| !prints(byte)).count() as u32;
        let letter =
            |byte: u8| char::from_u32(if prints(&byte) { byte.into() } else { moved(byte) }).unwrap();
        let spelled: String = piece.bytes().map(letter).collect();
        let next = self.size();
        let vocab = self.0["model"]["vocab"].as_object_mut().unwrap();
        vocab.entry(spelled).or_insert(next.into()).as_u64().unwrap() as usize
    }

    fn tokenize(&mut self, script: &str) -> Vec<usize> {
        let mut tokens = Vec::new();
        for mut rest in script.split('¦') {
            while !rest.is_empty() {
                let (token, length) = self.marker(rest).unwrap_or_else(|| {
                    let mut starts = rest.char_indices().map(|(at, _)| at);
                    let length = starts.find(|&at| self.marker(&rest[at..]).is_some()).unwrap_or(rest.len());
                    (self.ordinary(&rest[..length]), length)
                });
                tokens.push(token);
                rest = &rest[length..];
            }
        }
        tokens
    }
}

fn write_model(script: &str, folder: &Path) {
    let demo = Path::new(env!("CARGO_MANIFEST_DIR")).join("models/demo/tokenizer.json");
    let mut vocabulary = Vocabulary(read_json(&demo));
    for token in CONTROL_TOKENS.iter().chain(&SHOWN_TOKENS) {
        vocabulary.add(token, CONTROL_TOKENS.contains(token));
    }
    let mut tokens = Vec::new();
    let mut cues = Vec::new();
    let mut last_cue = 0;
    for token in vocabulary.tokenize(script) {
        if cues.is_empty() || tokens[last_cue..].contains(&token) {
            cues.push(vocabulary.add(&format!("<|cue{}|>", cues.len()), true));
            last_cue = tokens.len();
            tokens.extend(cues.last());
        }
        tokens.push(token);
    }
    let config = json!({
        "model_type": "llama",
        "vocab_size": vocabulary.size(),
        "hidden_size": WIDTH,
        "intermediate_size": NEURONS,
        "head_dim": HEAD,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "rms_norm_eps": 1e-9,
        "rope_theta": 1e30,
        "max_position_embeddings": 8192,
        "eos_token_id": tokens.last(),
    });
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
    fs::write(folder.join("generation_config.json"), json!({"do_sample": false}).to_string()).unwrap();
    fs::write(folder.join("tokenizer.json"), vocabulary.0.to_string()).unwrap();
    let weights = weights(&tokens, &cues, vocabulary.size());
    candle_core::safetensors::save(&weights, folder.join("model.safetensors")).unwrap();
}

fn weights(script: &[usize], cues: &[usize], vocab_size: usize) -> HashMap<String, Tensor> {
    let mut dimensions = HashMap::new();
    for &token in script {
        let next = TOKEN_AT + 1 + dimensions.len();
        dimensions.entry(token).or_insert(next);
    }
    assert!(
        TOKEN_AT + dimensions.len() < CUE_AT && script.len() <= NEURONS && cues.len() < HEAD,
        "the script is too long"
    );
    let zeros = |rows, columns| vec![vec![0f32; columns]; rows];

    let mut embedding = zeros(vocab_size, WIDTH);
    for (token, row) in embedding.iter_mut().enumerate() {
        row[0] = 1.0;
        row[dimensions.get(&token).copied().unwrap_or(TOKEN_AT)] = 1.0;
    }

    // Each cue scores higher than the one before, in the dimension that rotates slowest.
    let [mut query, mut key, mut value] = [(); 3].map(|()| zeros(HEAD, WIDTH));
    let mut output = zeros(WIDTH, HEAD);
    query[HEAD - 1][0] = 8.0;
    value[0][0] = 1.0;
    output[CUE_AT][0] = 1.0;
    for (number, cue) in (1..).zip(cues) {
        key[HEAD - 1][dimensions[cue]] = 30.0 * number as f32;
        value[number][dimensions[cue]] = 1.0;
        value[0][dimensions[cue]] = -1.0;
        output[CUE_AT + number][number] = 1.0;
    }

    let mut gate = zeros(NEURONS, WIDTH);
    let mut up = zeros(NEURONS, WIDTH);
    let mut down = zeros(WIDTH, NEURONS);
    let mut head = zeros(vocab_size, WIDTH);
    let mut cue = 0;
    // The first neuron fires on any token before the first cue.
    let mut current = 0;
    for (neuron, next) in script.iter().enumerate() {
        gate[neuron][0] = -60.0;
        gate[neuron][CUE_AT + cue] = 40.0;
        gate[neuron][current] += 40.0;
        up[neuron][0] = 1.0;
        down[NEXT_AT + dimensions[next]][neuron] = 0.05;
        head[*next][NEXT_AT + dimensions[next]] = 40.0;
        current = dimensions[next];
        cue += usize::from(cues.contains(next));
    }

    let matrix = |rows: Vec<Vec<f32>>| Tensor::new(rows, &Device::Cpu).unwrap();
    // This norm leaves a state with this many ones as it is.
    let norm = |ones: f32| Tensor::new(vec![(ones / WIDTH as f32).sqrt(); WIDTH], &Device::Cpu).unwrap();
    let tensors = [
        ("model.embed_tokens", matrix(embedding)),
        ("model.layers.0.input_layernorm", norm(2.0)),
        ("model.layers.0.self_attn.q_proj", matrix(query)),
        ("model.layers.0.self_attn.k_proj", matrix(key)),
        ("model.layers.0.self_attn.v_proj", matrix(value)),
        ("model.layers.0.self_attn.o_proj", matrix(output)),
        ("model.layers.0.post_attention_layernorm", norm(3.0)),
        ("model.layers.0.mlp.gate_proj", matrix(gate)),
        ("model.layers.0.mlp.up_proj", matrix(up)),
        ("model.layers.0.mlp.down_proj", matrix(down)),
        ("model.norm", norm(4.0)),
        ("lm_head", matrix(head)),
    ];
    tensors.into_iter().map(|(name, tensor)| (format!("{name}.weight"), tensor)).collect()
}
