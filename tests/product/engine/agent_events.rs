//! Whatever happens in an agent's day, each reply has the bits that one cold pass over its prompt gives.

use fastrand::Rng;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::{CHAT, Dialogue, ask, cached, tool, user};
use crate::support::files::{FLASH, checkpoint, path_str};
use crate::support::protocols::{COMPLETIONS, merged};
use crate::support::server::Server;

const TOOLS: [&str; 3] = ["get_time", "add", "get_weather"];
const ROUNDS: usize = 3;
const STEPS_PER_ROUND: usize = 6;

fn serve(model: &str, flags: &[&str]) -> Server {
    let model = checkpoint(model);
    let common =
        ["--model", path_str(&model), "--quantize", "q8_0", "--device", "cpu", "--chat-template", "glm-4.7"];
    Server::start(&[&common, flags].concat())
}

/// A prompt, and the log-probability that the engine gave the best token after it.
struct Observation {
    prompt: Value,
    best: f64,
    cached_tokens: usize,
}

struct Agent {
    rng: Rng,
    dialogue: Dialogue,
    seen: Vec<Observation>,
}

impl Agent {
    fn new(seed: u64) -> Self {
        let mut dialogue = Dialogue::new(json!({
            "tools": [tool(TOOLS[0])], "append_changes": true, "cache_salt": seed.to_string(),
            "parallel_tool_calls": false, "thinking_budget": 6, "max_tokens": 30, "seed": seed,
            "logprobs": true, "top_logprobs": 1,
        }));
        dialogue.messages().push(json!({"role": "system", "content": "Be brief."}));
        Self { rng: Rng::with_seed(seed), dialogue, seen: Vec::new() }
    }

    /// Something that may happen between two requests.
    fn interrupt(&mut self, server: &Server) {
        let Self { rng, dialogue, .. } = self;
        let name = TOOLS[rng.usize(1..TOOLS.len())];
        match rng.u8(..12) {
            0 => dialogue.0["tools"] = json!([tool(TOOLS[0]), tool(name)]),
            1 => dialogue.messages()[0]["content"] = format!("Be brief. Today is day {}.", rng.u8(..)).into(),
            2 => dialogue.0["clear_thinking"] = rng.bool().into(),
            3 => {
                _ = server.post(
                    CHAT,
                    merged(dialogue.0.clone(), json!({"prompt_cache_options": {"prewarm": true}})),
                )
            }
            4 => _ = server.post(CHAT, ask(&"A title. ".repeat(rng.usize(1..40)), json!({"max_tokens": 4}))),
            5 => server.stream(CHAT, merged(dialogue.0.clone(), json!({"seed": 0}))).take(2).for_each(drop),
            6 => {
                let url =
                    format!("{}/cache?cache_salt={}", server.url, dialogue.0["cache_salt"].as_str().unwrap());
                assert_eq!(server.agent.delete(url).call().unwrap().status(), 200);
            }
            // A pre-warm gets some time.
            _ => std::thread::sleep(std::time::Duration::from_millis(rng.u64(..20))),
        }
    }

    fn step(&mut self, server: &Server) {
        let text = "The river is green. ".repeat(self.rng.usize(1..6));
        if self.dialogue.run_tools(&text) == 0 {
            self.dialogue.messages().push(user(&text));
        }
        let definition =
            json!({"name": format!("look_{}", self.rng.u8(..)), "input_schema": {"type": "object"}});
        let addition =
            json!({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}});
        let note = match self.rng.u8(..10) {
            0 => Some(json!({"role": "system", "content": [addition]})),
            1 => Some(json!({"role": "system", "content": "Hurry.", "clear_at": "next_user_message"})),
            _ => None,
        };
        self.dialogue.messages().extend(note);
        let call = json!({"type": "function", "function": {"name": TOOLS[0]}});
        self.dialogue.0["tool_choice"] = if self.rng.bool() { call } else { "none".into() };
        self.interrupt(server);

        let prompt = server.post("/tokenize", &self.dialogue.0)["tokens"].take();
        let reply = self.dialogue.send(server);
        assert_eq!(reply["usage"]["prompt_tokens"], prompt.as_array().unwrap().len());
        let best =
            reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"][0]["logprob"].as_f64().unwrap();
        self.seen.push(Observation { prompt, best, cached_tokens: cached(&reply) });
    }
}

#[test]
fn changes_prewarms_side_requests_forgetting_and_kills_change_no_bit() {
    for model in [FLASH, "Qwen3.5-35B-A3B", "GLM-5.3-Flash"] {
        let folder = TempDir::new().unwrap();
        let flags =
            ["--cache-tokens", "4096", "--cache-snapshots", "9", "--cache-dir", path_str(folder.path())];
        let mut agents = [1, 2, 3].map(Agent::new);
        let mut prewarmed = 0;
        // Each round ends with a kill.
        for _ in 0..ROUNDS {
            let server = &serve(model, &flags);
            std::thread::scope(|scope| {
                for agent in &mut agents {
                    scope.spawn(move || {
                        for _ in 0..STEPS_PER_ROUND {
                            agent.step(server);
                        }
                    });
                }
            });
            prewarmed += server.metric(r#"prefill_tokens_total{kind="prewarm"}"#);
        }
        let seen: Vec<Observation> = agents.into_iter().flat_map(|agent| agent.seen).collect();
        assert!(
            prewarmed > 0 && seen.iter().filter(|each| each.cached_tokens > 100).count() > seen.len() / 2
        );

        let cold = serve(model, &["--threads", "1"]);
        for (index, Observation { prompt, best, .. }) in seen.into_iter().enumerate() {
            let fields =
                json!({"max_tokens": 1, "logprobs": 1, "temperature": 0, "cache_salt": index.to_string()});
            let reply = cold.post(COMPLETIONS, merged(fields, json!({"prompt": prompt})));
            assert_eq!(reply["choices"][0]["logprobs"]["token_logprobs"][0], best, "{model}, reply {index}");
        }
    }
}
