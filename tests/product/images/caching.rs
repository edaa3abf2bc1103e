//! An image is decoded once, goes through the tower once, and shares nothing with another.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::{CHAT, cached, computed, count, message};
use crate::support::files::{CheckpointCopy, path_str};
use crate::support::images::{GLM_HYBRID, GLM_MOE, QWEN, fixture, picture, serve, showing};
use crate::support::server::{Server, shut_down};

/// All of one size.
const SCREENSHOTS: [&str; 5] = ["grey.png", "alpha.png", "palette.png", "lossy.webp", "cmyk.jpg"];

fn counts(server: &Server) -> [usize; 2] {
    server.wait_until_idle();
    ["decoded_images_total", "encoded_images_total"].map(|name| server.metric(name))
}

/// The grammar gives random weights an answer, so that a turn ends as a real one does.
fn send(server: &Server, messages: &[Value], clears: bool) -> Value {
    let body = json!({
        "messages": messages, "clear_thinking": clears, "guided_choice": ["A picture."],
        "thinking_budget": 6, "temperature": 0, "logprobs": true,
    });
    let reply = server.post(CHAT, body);
    server.wait_until_idle();
    reply
}

fn show(server: &Server, name: &str) -> Value {
    send(server, &[showing(CHAT, &picture(name))], true)
}

#[test]
fn five_screenshots_run_the_tower_five_times_in_both_modes_and_across_a_restart() {
    for (model, clears) in
        [(QWEN, true), (QWEN, false), (GLM_MOE, true), (GLM_MOE, false), (GLM_HYBRID, true)]
    {
        let folder = TempDir::new().unwrap();
        let start = || serve(model, &["--cache-dir", path_str(folder.path())]);
        let mut server = start();
        let mut messages = Vec::new();
        let mut first_turn = None;
        for (turn, name) in SCREENSHOTS.into_iter().enumerate() {
            if turn == 3 {
                assert_eq!(counts(&server), [3, 3]);
                shut_down(server);
                server = start();
            }
            messages.push(showing(CHAT, &picture(name)));
            let reply = send(&server, &messages, clears);
            // Each turn adds what the first one did, and the tokens that end the last reply.
            let most = *first_turn.get_or_insert(computed(&reply)) + 12;
            assert!(computed(&reply) <= most, "{model}, {clears}, turn {turn}: {}", reply["usage"]);
            messages.push(message(&reply).clone());
        }
        // An agent drops its oldest screenshot, so the others are read again at new positions.
        messages[0]["content"] = "An old screenshot.".into();
        messages.pop();
        let reply = send(&server, &messages, clears);
        assert!(cached(&reply) < first_turn.unwrap());
        assert_eq!(counts(&server), [2, 2], "{model}, {clears}");
        assert_eq!(reply["choices"], send(&serve(model, &["--no-prewarm"]), &messages, clears)["choices"]);
    }
}

#[test]
fn two_pictures_of_one_size_share_no_page() {
    let server = serve(GLM_MOE, &[]);
    let first = show(&server, SCREENSHOTS[0]);
    let second = show(&server, SCREENSHOTS[1]);
    assert_eq!(first["usage"]["prompt_tokens"], second["usage"]["prompt_tokens"]);
    // `[gMASK]<sop><|user|><|begin_of_image|>`
    assert_eq!(cached(&second), 4);
    assert_ne!(first["choices"], second["choices"]);
    assert_eq!(second["choices"], show(&serve(GLM_MOE, &[]), SCREENSHOTS[1])["choices"]);
    assert_eq!(computed(&show(&server, SCREENSHOTS[0])), 1);
}

#[test]
fn a_changed_image_is_reported_as_a_changed_message() {
    let server = serve(GLM_MOE, &[]);
    let answer = message(&show(&server, SCREENSHOTS[0])).clone();
    let changed = [showing(CHAT, &picture(SCREENSHOTS[1])), answer, showing(CHAT, &picture(SCREENSHOTS[0]))];
    let miss = send(&server, &changed, false)["cache_miss"].take();
    assert_eq!((count(&miss["message_index"]), &miss["cause"]), (0, &json!("message_changed")));
}

#[test]
fn choices_and_repeats_of_an_image_share_one_run() {
    let server = serve(QWEN, &[]);
    let question = showing(CHAT, &picture(SCREENSHOTS[0]));
    server.post(CHAT, json!({"messages": [question, question], "n": 3, "max_tokens": 2}));
    assert_eq!(counts(&server), [1, 1]);
}

#[test]
fn stored_pages_are_not_used_with_another_tower_or_size() {
    let copy = CheckpointCopy::of(&fixture(GLM_MOE));
    let folder = TempDir::new().unwrap();
    let cached_with = |flags: &[&str]| {
        let model = copy.file("model.gguf");
        let server = Server::start(
            &[&["--model", path_str(&model), "--cache-dir", path_str(folder.path())], flags].concat(),
        );
        let reply = show(&server, SCREENSHOTS[0]);
        shut_down(server);
        cached(&reply)
    };
    assert_eq!(cached_with(&[]), 0);
    assert!(cached_with(&[]) > 10);
    assert_eq!(cached_with(&["--image-tokens", "3"]), 4);
    fs::copy(fixture("GLM-4.1V-vision/mmproj.gguf"), copy.file("mmproj.gguf")).unwrap();
    assert_eq!(cached_with(&[]), 4);
}

#[test]
fn a_salt_shares_no_features_and_forgetting_it_deletes_them() {
    let folder = TempDir::new().unwrap();
    let server = serve(GLM_MOE, &["--cache-dir", path_str(folder.path())]);
    let show_as = |salt: &str| {
        server.post(CHAT, json!({"messages": [showing(CHAT, &picture(SCREENSHOTS[0]))], "max_tokens": 1, "cache_salt": salt}));
        counts(&server)
    };
    let forget = |salt: &str| {
        let response = server.agent.delete(format!("{}/cache?cache_salt={salt}", server.url)).call().unwrap();
        assert_eq!(response.status(), 200);
    };
    assert_eq!([show_as("a"), show_as("b")], [[1, 1], [2, 2]]);
    forget("a");
    assert_eq!([show_as("b"), show_as("a")], [[2, 2], [3, 3]]);
    forget("a");
    forget("b");
    assert_eq!(folder.path().join("v1/pages").read_dir().unwrap().count(), 0);
    assert_eq!(server.metric("feature_bytes"), 0);
}
