//! A request's log-probabilities are the same, to the bit, however the engine came by them.

use fastrand::Rng;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::{cached, computed};
use crate::support::files::{FLASH, checkpoint, path_str};
use crate::support::protocols::COMPLETIONS;
use crate::support::server::{Server, shut_down};

/// Latent attention, grouped-query attention, latent attention with an indexer, and both kinds of hybrid.
const MODELS: [&str; 5] = [FLASH, "GLM-4.7", "GLM-5.2", "Qwen3.5-35B-A3B", "GLM-5.3-Flash"];

/// Serves on the CPU, the only device on which equal bits are promised.
fn serve(model: &str, flags: &[&str]) -> Server {
    let model = checkpoint(model);
    Server::start(&[&["--model", path_str(&model), "--quantize", "q8_0", "--device", "cpu"], flags].concat())
}

/// Tokens, and the log-probabilities of the last of them. JSON prints each float so that it reads back exactly.
#[derive(Clone, Debug, PartialEq)]
struct Scored {
    tokens: Vec<u32>,
    logprobs: Vec<Option<f64>>,
}

fn scored(reply: &Value, choice: usize) -> Scored {
    let logprobs = &reply["choices"][choice]["logprobs"];
    Scored {
        tokens: serde_json::from_value(logprobs["token_ids"].clone()).unwrap(),
        logprobs: serde_json::from_value(logprobs["token_logprobs"].clone()).unwrap(),
    }
}

fn random_tokens(rng: &mut Rng, count: usize) -> Vec<u32> {
    (0..count).map(|_| rng.u32(..680)).collect()
}

fn greedy(prompt: impl Into<Value>) -> Value {
    json!({"prompt": prompt.into(), "max_tokens": 200, "temperature": 0, "ignore_eos": true, "logprobs": 0})
}

#[test]
fn alone_cached_batched_preempted_and_restored_are_alike() {
    let mut rng = Rng::with_seed(1);
    let prompt = random_tokens(&mut rng, 150);
    let batch = vec![random_tokens(&mut rng, 100), random_tokens(&mut rng, 7), prompt.clone()];
    for model in MODELS {
        let folder = TempDir::new().unwrap();
        let with_disk = ["--cache-dir", path_str(folder.path()), "--threads", "1"];
        let server = serve(model, &with_disk);
        let alone = scored(&server.post(COMPLETIONS, greedy(prompt.clone())), 0);
        assert_eq!(alone.logprobs.len(), 200);

        let reply = server.post(COMPLETIONS, greedy(prompt.clone()));
        assert_eq!(computed(&reply), 1);
        assert_eq!(scored(&reply, 0), alone, "{model}, cached");
        shut_down(server);

        let reply = serve(model, &with_disk).post(COMPLETIONS, greedy(prompt.clone()));
        assert_eq!(computed(&reply), 1);
        assert_eq!(scored(&reply, 0), alone, "{model}, restored");

        let roomy = serve(model, &["--threads", "3", "--prefill-chunk", "37"]);
        let reply = roomy.post(COMPLETIONS, greedy(batch.clone()));
        assert_eq!(cached(&reply), 0);
        assert_eq!(scored(&reply, 2), alone, "{model}, batched");

        // The last of the batch is the one to give way.
        let cramped = serve(model, &["--cache-tokens", "640"]);
        let reply = cramped.post(COMPLETIONS, greedy(batch.clone()));
        assert!(cramped.metric("preemptions_total") > 0);
        assert_eq!(scored(&reply, 2), alone, "{model}, pre-empted");
    }
}

/// Sends forks of earlier sequences, and hangs up on some. Returns each whole sequence.
fn random_client(server: &Server, seed: u64) -> Vec<Scored> {
    let mut rng = Rng::with_seed(seed);
    let mut known = vec![Scored { tokens: (0..200).collect(), logprobs: Vec::new() }];
    for _ in 0..8 {
        let mut prompt = known[rng.usize(..known.len())].tokens.clone();
        prompt.truncate(rng.usize(1..400));
        let new = rng.usize(..3) * rng.usize(..60);
        prompt.extend(random_tokens(&mut rng, new));
        let body = json!({
            "prompt": prompt, "max_tokens": rng.usize(1..200), "ignore_eos": true, "logprobs": 0, "seed": rng.u32(..),
        });
        if rng.u8(..4) == 0 {
            server.stream(COMPLETIONS, body).take(rng.usize(..5)).for_each(drop);
            continue;
        }
        let reply = scored(&server.post(COMPLETIONS, body), 0);
        known.push(Scored { tokens: [prompt, reply.tokens].concat(), logprobs: reply.logprobs });
    }
    known.split_off(1)
}

#[test]
fn any_mix_of_requests_gives_the_bits_of_one_cold_pass_and_leaks_no_page() {
    for model in MODELS {
        let folder = TempDir::new().unwrap();
        let flags =
            ["--cache-tokens", "768", "--prefill-chunk", "50", "--cache-dir", path_str(folder.path())];
        let server = &serve(model, &flags);
        let sequences = std::thread::scope(|scope| {
            let clients = [1, 2, 3, 4, 5].map(|seed| scope.spawn(move || random_client(server, seed)));
            clients.map(|client| client.join().unwrap()).concat()
        });
        assert!(sequences.len() > 20);
        let cold = serve(model, &["--threads", "1"]);
        for sequence in sequences {
            // Scoring a prompt takes nothing from the cache.
            let body = json!({"prompt": sequence.tokens, "max_tokens": 0, "echo": true, "logprobs": 0});
            let expected = scored(&cold.post(COMPLETIONS, body), 0).logprobs;
            assert_eq!(sequence.logprobs, expected[expected.len() - sequence.logprobs.len()..], "{model}");
        }
        server.wait_until_idle();
        assert_eq!(server.metric(r#"kv_pages{state="held"}"#), 0);
        assert!(server.metric("cached_tokens_total") > 1000);
    }
}
