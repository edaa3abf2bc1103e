//! No token is prefilled twice. All by token counts, on the demo model.

use serde_json::{Value, json};

use crate::support::agent_loop::{agent_dialogue, play_turn, tokens_in};
use crate::support::dialogue::{
    CHAT, Dialogue, PICK, RECALL, ask, cached, computed, count, message, recalled, tool, user,
};
use crate::support::server::Server;

#[test]
fn fifty_turns_compute_only_their_new_messages_in_both_modes() {
    for clear in [false, true] {
        let server = Server::start(&[]);
        let mut dialogue = agent_dialogue(clear);
        let mut tool_loops = 0;
        for turn in 0..50 {
            tool_loops += play_turn(&server, &mut dialogue, turn);
            server.wait_until_idle();
        }
        assert!(tool_loops >= 3);
        assert_eq!(server.metric(r#"prefill_tokens_total{kind="prewarm"}"#) > 0, clear);
    }
}

#[test]
fn the_other_formats_replay_and_prewarm_too() {
    for (format, new) in [
        ("glm-4.5", "<|user|>\nHi<|assistant|>"),
        ("glm-5.2", "<|user|>Hi<|assistant|><think>"),
        ("qwen3", "<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ("minimax-m2", "[e~[\n]~b]user\nHi[e~[\n]~b]ai\n<think>\n"),
    ] {
        let server = Server::start(&["--chat-template", format]);
        for clear in [false, true] {
            let mut dialogue = Dialogue::new(
                json!({"clear_thinking": clear, "max_tokens": 40, "temperature": 1, "seed": 1}),
            );
            dialogue.say(&server, PICK);
            for _ in 0..3 {
                server.wait_until_idle();
                let reply = dialogue.say(&server, "Hi");
                // A reply that was cut off is also closed.
                assert!(computed(&reply) <= tokens_in(&server, new) + 2, "{format}: {reply}");
            }
        }
    }
}

#[test]
fn both_modes_branches_are_kept() {
    let server = Server::start(&[]);
    let mut dialogue = Dialogue::new(json!({}));
    let picked = dialogue.say(&server, PICK);
    server.wait_until_idle();
    for (clear, answer) in [(true, "I do not remember.".into()), (false, recalled(&picked))] {
        let mut branch = dialogue.clone();
        branch.0["clear_thinking"] = clear.into();
        let reply = branch.say(&server, RECALL);
        assert_eq!(message(&reply)["content"], answer);
        assert!(computed(&reply) <= tokens_in(&server, &format!("<|user|>{RECALL}<|assistant|><think>")));
    }
}

#[test]
fn an_edit_is_obeyed_and_no_replay_gives_the_template() {
    for (flags, newline) in [(&[][..], "\n"), (&["--no-replay"], "")] {
        let server = Server::start(flags);
        let mut dialogue = Dialogue::new(json!({"clear_thinking": false}));
        dialogue.say(&server, "Say tiger.");
        let mut prompt = |key: &str, value: &str| {
            dialogue.messages()[1][key] = value.into();
            let rendered = server.post("/tokenize", &dialogue.0);
            let reply = rendered["prompt"].as_str().unwrap().split("<think>").nth(1).unwrap();
            reply.replace("<|assistant|>", "")
        };
        assert_eq!(
            prompt("content", " You said tiger.\n"),
            format!("I should say tiger.{newline}</think>You said tiger.")
        );
        assert_eq!(prompt("content", "You said lemon."), "I should say tiger.</think>You said lemon.");
        prompt("content", "You said tiger.");
        assert_eq!(
            prompt("reasoning_content", "I should say  tiger."),
            "I should say  tiger.</think>You said tiger."
        );
    }
}

#[test]
fn a_reply_that_was_cut_short_replays_as_the_client_got_it() {
    let server = Server::start(&[]);
    for (question, fields, written) in [
        ("Say tiger.", json!({"max_tokens": 2}), "I should</think>"),
        ("Say tiger.", json!({"stop": "ger"}), "I should say tiger.\n</think>You said ti"),
        (
            "Save tiger to a.txt.",
            json!({"tools": [tool("write_file")], "max_tokens": 19}),
            "I will write the file.\n</think>Saving it.<tool_call>write_file<arg_key>path</arg_key><arg_value>a.txt",
        ),
    ] {
        let mut dialogue = Dialogue::new(fields);
        dialogue.0["clear_thinking"] = false.into();
        dialogue.say(&server, question);
        dialogue.messages().push(user("U"));
        let prompt = &server.post("/tokenize", &dialogue.0)["prompt"];
        assert!(
            prompt.as_str().unwrap().ends_with(&format!("<think>{written}<|user|>U<|assistant|><think>")),
            "{prompt}"
        );
    }
}

#[test]
fn twelve_conversations_stay_cached_and_share_their_system_prompt_once() {
    let server = Server::start(&[]);
    let system = "Answer in plain words. ".repeat(120);
    let mut dialogues = vec![agent_dialogue(false); 12];
    let shared = tokens_in(&server, &system);
    std::thread::scope(|scope| {
        for (index, dialogue) in dialogues.iter_mut().enumerate() {
            dialogue.messages().push(json!({"role": "system", "content": system}));
            let server = &server;
            scope.spawn(move || dialogue.say(server, &format!("Say {index}.")));
        }
    });
    assert!(server.metric(r#"prefill_tokens_total{kind="request"}"#) < shared * 3 / 2);
    assert!(server.metric(r#"kv_pages{state="cached"}"#) < shared / 64 + 12 * 4);
    for turn in 0..3 {
        for dialogue in &mut dialogues {
            play_turn(&server, dialogue, turn);
        }
    }
}

#[test]
fn choices_share_the_prompt() {
    let server = Server::start(&[]);
    let reply = server.post(CHAT, ask(PICK, json!({"n": 6, "temperature": 1, "seed": 3})));
    let secrets: std::collections::HashSet<_> = reply["choices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|choice| choice["message"]["reasoning_content"].to_string())
        .collect();
    assert!(secrets.len() > 3);
    // Each needs the last token's logits.
    assert_eq!(
        server.metric(r#"prefill_tokens_total{kind="request"}"#),
        count(&reply["usage"]["prompt_tokens"]) + 5
    );
}

#[test]
fn the_billing_line_is_left_out() {
    let server = Server::start(&[]);
    let request = |nonce| {
        let billing = format!("x-anthropic-billing-header: cc_version=2; cch={nonce};");
        let system = json!([{"type": "text", "text": billing}, {"type": "text", "text": "Be brief."}]);
        [
            json!({"system": system, "messages": [user("Hi")], "max_tokens": 1}),
            json!({"messages": [{"role": "system", "content": system}, user("Hi")], "max_tokens": 1}),
        ]
    };
    server.post("/v1/messages", &request("aaaaa")[0]);
    assert_eq!(computed(&server.post(CHAT, &request("bbbbb")[1])), 1);
    assert_eq!(
        server.post("/tokenize", &request("c")[1])["prompt"],
        "[gMASK]<sop><|system|>Be brief.<|user|>Hi<|assistant|><think>"
    );
}

#[test]
fn salts_share_no_pages_replay_restored_reasoning_or_explanations() {
    let server = Server::start(&["--restore-reasoning"]);
    let mut dialogue = Dialogue::new(json!({"clear_thinking": false, "cache_salt": "a"}));
    dialogue.say(&server, PICK);
    dialogue.0["cache_salt"] = "b".into();
    assert!(!server.post("/tokenize", &dialogue.0)["prompt"].as_str().unwrap().contains('\n'));
    dialogue.messages()[1]["reasoning_content"] = Value::Null;
    let reply = dialogue.say(&server, RECALL);
    assert_eq!(cached(&reply), 0);
    assert_eq!(reply["cache_miss"], Value::Null);
    assert_eq!(message(&reply)["content"], "I do not remember.");
}

#[test]
fn prewarming_evicts_no_live_conversation() {
    let server = Server::start(&["--cache-tokens", "1024"]);
    let filler = json!({"prompt": vec![7; 11 * 64 - 1], "max_tokens": 1});
    server.post("/v1/completions", &filler);
    // Its own five pages fill the cache, so the cleared form can take only their place.
    let mut dialogue = agent_dialogue(true);
    play_turn(&server, &mut dialogue, 0);
    server.wait_until_idle();
    assert!(server.metric(r#"kv_pages{state="free"}"#) <= 1);
    assert_eq!(computed(&server.post("/v1/completions", &filler)), 1);
}
