//! Which repository and which file a name on the hub stands for.

use super::mock_hub::{Files, MockHub};
use crate::support::files::{FLASH, Gguf};
use crate::support::server::{assert_contains, failure};

/// Each file is a little larger than the one before it.
fn hub_of(names: &[&str]) -> MockHub {
    let model = Gguf::of(FLASH).bytes();
    let file = |(index, name): (usize, &&str)| (name.to_string(), [model.clone(), vec![0; index]].concat());
    MockHub::with(names.iter().enumerate().map(file).collect::<Files>())
}

#[track_caller]
fn assert_takes(hub: &MockHub, name: &str, repository: &str, file: &str) {
    let path = hub.output(&["pull", name]).replace('\\', "/");
    assert!(path.contains(&format!("/models--{repository}/")), "{name}: {path}");
    assert!(path.trim().ends_with(&format!("/{file}")), "{name}: {path}");
}

#[test]
fn names_and_addresses_are_read_as_people_paste_them() {
    let hub = hub_of(&["small/m-Q2_K.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf"]);
    for (name, file) in [
        ("acme/m:latest", "m-Q8_0.gguf"),
        (" hf.co/acme/m:Q4_K_M\r", "m-Q4_K_M.gguf"),
        ("acme/m:m-Q4_K_M.gguf", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/acme/m/", "m-Q8_0.gguf"),
        ("HTTPS://www.HuggingFace.co/acme/m/tree/main#files", "m-Q8_0.gguf"),
        ("https://huggingface.co/acme/m/tree/main/small", "m-Q2_K.gguf"),
        ("https://huggingface.co/acme/m/blob/main/README.md", "m-Q8_0.gguf"),
        ("https://huggingface.co/acme/m/blob/main/small%2Fm-Q2_K.gguf", "m-Q2_K.gguf"),
        ("https://huggingface.co/acme/m/resolve/main/m-Q4_K_M.gguf?download=true", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/acme/m?show_file_info=m-Q4_K_M.gguf", "m-Q4_K_M.gguf"),
        ("hf://acme/m/small/m-Q2_K.gguf", "m-Q2_K.gguf"),
        (&format!("{}/acme/m/blob/main/m-Q4_K_M.gguf", hub.url), "m-Q4_K_M.gguf"),
    ] {
        assert_takes(&hub, name, "acme--m", file);
    }
    for model in ["GLM-4.5", "GLM-5.3", "GLM-5.3-Flash"] {
        let name = model.to_lowercase() + ":latest";
        assert_takes(&hub, &name, &format!("unsloth--{model}-GGUF"), "m-Q8_0.gguf");
    }
    for (name, word) in [
        ("hf.co/acme/m/blob/main/other-Q8_0.gguf", "it has no other-Q8_0.gguf"),
        ("hf.co/acme/m/tree/..", "no name"),
        ("hf.co/datasets/acme/m", "no name"),
        ("https://example.invalid/acme/m", "no name"),
    ] {
        assert_contains(&failure(&mut hub.command(&["pull", name])), &[word]);
    }
}

#[test]
fn a_side_file_is_not_the_model_and_the_default_stops_at_q8_0() {
    let hub = hub_of(&[
        "model-Q4_K_M.gguf",
        "dflash-m-Q8_0.gguf",
        "EAGLE3-m-Q8_0.gguf",
        "dspark-m-Q8_0.gguf",
        "m-DFlash2-Q8_0.gguf",
        "m.draft.Q4_K_M.gguf",
        "lora/m-Q8_0.gguf",
    ]);
    assert_takes(&hub, "acme/m", "acme--m", "model-Q4_K_M.gguf");
    assert_contains(&failure(&mut hub.command(&["pull", "acme/m:Q8_0"])), &["it has no Q8_0"]);
    // Here the word is part of the model's name.
    let hub = hub_of(&["m-LoRA-Q8_0.gguf", "m-LoRA-UD-Q8_K_XL.gguf"]);
    assert_takes(&hub, "acme/m", "acme--m", "m-LoRA-Q8_0.gguf");
    assert_takes(&hub, "acme/m:Q8_K_XL", "acme--m", "m-LoRA-UD-Q8_K_XL.gguf");
}
