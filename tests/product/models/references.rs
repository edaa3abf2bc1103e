//! Each architecture against the log-probabilities that transformers gave.

use crate::support::files::{FLASH, checkpoint, path_str};
use crate::support::reference::{assert_matches, logprob_errors};
use crate::support::server::Server;

fn median_error(name: &str, flags: &[&str]) -> f64 {
    let errors = logprob_errors(
        &Server::start(&[&["--model", path_str(&checkpoint(name))], flags].concat()),
        name,
        false,
    );
    errors[errors.len() / 2]
}

macro_rules! references {
    ($($test:ident: $name:literal, $files:expr;)*) => {$(
        #[test]
        fn $test() {
            $files.iter().for_each(|file| assert_matches(&checkpoint($name).join(file), $name));
            assert!(median_error($name, &[]) < 0.01, "at default precision");
        }
    )*};
}

const BOTH: [&str; 2] = ["", "model.gguf"];

references! {
    glm4_moe_lite: "GLM-4.7-Flash", BOTH;
    glm4_moe_air: "GLM-4.5-Air", BOTH;
    glm4_moe: "GLM-4.7", BOTH;
    glm4: "GLM-4-9B-0414", BOTH;
    glm_moe_dsa: "GLM-5.2", BOTH;
    llama: "SmolLM2", BOTH;
    smollm3: "SmolLM3-3B", BOTH;
    qwen3: "Qwen3-0.6B", BOTH;
    qwen3_moe: "Qwen3-30B-A3B", BOTH;
    qwen3_5: "Qwen3.5-27B", BOTH;
    qwen3_5_moe: "Qwen3.5-35B-A3B", BOTH;
    glm5_next: "GLM-5.3-Flash", BOTH;
    minimax_m2: "MiniMax-M2", [""];
    fp8_per_channel: "GLM-4.7-FP8", [""];
    fp8_per_block: "GLM-5-FP8", [""];
    yarn_latent: "GLM-4.7-Flash-yarn", BOTH;
    yarn_grouped: "Qwen3-0.6B-yarn", BOTH;
}

#[test]
fn rounding_options_cost_some_accuracy_and_no_more() {
    let plain = median_error(FLASH, &["--device", "cpu"]);
    for (name, flags, most) in [
        (FLASH, ["--kv-dtype", "q8"], 0.02),
        (FLASH, ["--quantize", "q8_0"], 0.05),
        (FLASH, ["--quantize", "Q4_K"], 0.4),
        ("GLM-4.7-FP8", ["--quantize", "q8_0"], 0.05),
    ] {
        let error = median_error(name, &[&flags[..], &["--device", "cpu"]].concat());
        assert!(plain < error && error < most, "{flags:?}: {error}");
    }
}
