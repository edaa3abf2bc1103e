//! Responses that refer to earlier ones, and Codex's compaction.

use serde_json::{Value, json};

use crate::support::dialogue::{PICK, RECALL, count, tool, user};
use crate::support::files::path_str;
use crate::support::protocols::{RESPONSES, joined, merged, warning_params};
use crate::support::server::{Server, assert_contains};

fn text(response: &Value) -> &Value {
    &response["output"][1]["content"][0]["text"]
}

/// What recalling must give after this response.
fn recalled(picked: &Value) -> String {
    picked["output"][0]["content"][0]["text"].as_str().unwrap().trim().replace("The secret is", "It was")
}

fn cached(response: &Value) -> usize {
    count(&response["usage"]["input_tokens_details"]["cached_tokens"])
}

fn by_id(picked: &Value) -> Value {
    json!({"previous_response_id": picked["id"], "input": RECALL})
}

fn by_reference(picked: &Value) -> Value {
    let reference = |index: usize| json!({"type": "item_reference", "id": picked["output"][index]["id"]});
    json!({"input": [user(PICK), reference(0), reference(1), user(RECALL)]})
}

fn preserving(flags: &[&str]) -> Server {
    Server::start(&[&["--clear-thinking", "false"], flags].concat())
}

#[test]
fn a_stored_response_goes_on_with_its_reasoning_and_its_cache() {
    let server = preserving(&[]);
    let body = json!({"input": PICK, "temperature": 0.5, "seed": 1});
    let streamed = server.stream(RESPONSES, body.clone()).last().unwrap()["response"].take();
    for picked in [streamed, server.post(RESPONSES, body)] {
        for next in [by_id(&picked), by_reference(&picked)] {
            let counted = server.post("/v1/responses/input_tokens", &next);
            let reply = server.post(RESPONSES, next);
            assert_eq!(*text(&reply), recalled(&picked));
            assert!(cached(&reply) >= count(&picked["usage"]["total_tokens"]) - 1);
            assert_eq!(counted["input_tokens"], reply["usage"]["input_tokens"]);
        }
    }
}

#[test]
fn a_chain_inherits_every_turn_but_no_instructions() {
    let server = preserving(&[]);
    let first = server.post(RESPONSES, json!({"input": "Say tiger.", "instructions": "Be brief."}));
    let second = server.post(RESPONSES, json!({"input": "Say lemon.", "previous_response_id": first["id"]}));
    let mut history = vec![user("Say tiger.")];
    history.extend(first["output"].as_array().unwrap().clone());
    history.push(user("Say lemon."));
    history.extend(second["output"].as_array().unwrap().clone());
    history.push(user(RECALL));
    let tokens = |body| server.post("/v1/responses/input_tokens", body);
    assert_eq!(tokens(by_id(&second)), tokens(json!({"input": history})));
}

#[test]
fn tenants_see_only_their_own_and_may_delete_it() {
    let server = preserving(&[]);
    let picked = server.post(RESPONSES, json!({"input": PICK, "cache_salt": "ours"}));
    for salt in [json!({}), json!({"cache_salt": "theirs"})] {
        let (status, refusal) = server.try_post(RESPONSES, merged(by_id(&picked), salt.clone()));
        assert_eq!(status, 400);
        assert_eq!(refusal["error"]["code"], "previous_response_not_found");
        assert_eq!(server.try_post(RESPONSES, merged(by_reference(&picked), salt)).0, 404);
    }
    let path = format!("{RESPONSES}/{}", picked["id"].as_str().unwrap());
    let delete = |query| server.agent.delete(format!("{}{path}{query}", server.url)).call().unwrap().status();
    assert_contains(&server.get(&path), &["not_found"]);
    assert_eq!(delete(""), 404);
    assert_eq!(
        serde_json::from_str::<Value>(&server.get(&format!("{path}?cache_salt=ours"))).unwrap(),
        picked
    );
    assert_eq!(delete("?cache_salt=ours"), 200);
    assert_eq!(server.try_post(RESPONSES, merged(by_id(&picked), json!({"cache_salt": "ours"}))).0, 400);
}

#[test]
fn the_store_is_bounded_and_what_it_has_lost_is_an_error() {
    let server = preserving(&["--response-store", "20KB"]);
    let unstored = server.post(RESPONSES, json!({"input": PICK, "store": false}));
    assert_eq!(server.try_post(RESPONSES, by_id(&unstored)).0, 400);
    let oldest = server.post(RESPONSES, json!({"input": PICK}));
    let newest =
        (0..20).map(|_| server.post(RESPONSES, json!({"input": PICK}))).collect::<Vec<_>>().remove(19);
    assert_eq!(*text(&server.post(RESPONSES, by_id(&newest))), recalled(&newest));
    assert_eq!(server.try_post(RESPONSES, by_id(&oldest)).0, 400);
    let (status, refusal) = server.try_post(RESPONSES, by_reference(&oldest));
    assert_eq!((status, &refusal["error"]["param"]), (404, &json!("input[1]")));
    let too_large =
        server.post(RESPONSES, json!({"input": PICK, "tools": [], "tool_choice": {"x": "y".repeat(20_000)}}));
    assert_eq!(too_large["store"], false);
    server.post(RESPONSES, by_id(&newest));
}

#[test]
fn responses_outlast_a_crash_in_the_cache_folder_until_they_are_deleted() {
    let folder = tempfile::TempDir::new().unwrap();
    let start = || preserving(&["--cache-dir", path_str(folder.path())]);
    let picked = start().post(RESPONSES, json!({"input": PICK, "temperature": 0.5, "seed": 1}));
    let server = start();
    for next in [by_id(&picked), by_reference(&picked)] {
        assert_eq!(*text(&server.post(RESPONSES, merged(next, json!({"store": false})))), recalled(&picked));
    }
    server
        .agent
        .delete(format!("{}{RESPONSES}/{}", server.url, picked["id"].as_str().unwrap()))
        .call()
        .unwrap();
    assert_eq!(folder.path().join("responses/v1/links").read_dir().unwrap().count(), 0);
    drop(server);
    assert_eq!(start().try_post(RESPONSES, by_reference(&picked)).0, 404);
}

#[test]
fn a_long_conversation_is_stored_once_whether_it_is_chained_or_sent_whole() {
    let server = preserving(&["--response-store", "600KB"]);
    let other = server.post(RESPONSES, json!({"input": PICK}));
    let mut last = Value::Null;
    let mut history = Vec::new();
    for _ in 0..80 {
        let chained = json!({"input": "Hi", "max_output_tokens": 1, "previous_response_id": last});
        last = server.post(RESPONSES, chained)["id"].take();
        history.push(user("Ho"));
        let reply = server.post(RESPONSES, json!({"input": history, "max_output_tokens": 1}));
        history.extend(reply["output"].as_array().unwrap().clone());
    }
    assert_eq!(*text(&server.post(RESPONSES, by_id(&other))), recalled(&other));
}

#[test]
fn a_client_that_reads_only_summaries_gets_the_reasoning_and_can_return_it() {
    let server = preserving(&[]);
    let body = json!({"input": PICK, "store": false, "reasoning": {"summary": "auto"}});
    let events: Vec<Value> = server.stream(RESPONSES, body).collect();
    let picked = &events.last().unwrap()["response"];
    let item = &picked["output"][0];
    let is_summary = |event: &&Value| event["type"] == "response.reasoning_summary_text.delta";
    let summary = joined(&events.iter().filter(is_summary).cloned().collect::<Vec<_>>(), "/delta");
    assert_eq!(item["content"][0]["text"], summary);
    assert_eq!(item["summary"][0]["text"], summary);
    for key in ["summary", "encrypted_content"] {
        let input =
            json!([user(PICK), {"type": "reasoning", key: item[key]}, picked["output"][1], user(RECALL)]);
        assert_eq!(*text(&server.post(RESPONSES, json!({"input": input}))), recalled(picked));
    }
}

/// A turn with a tool, and then the request that has Codex's history summarised.
fn compaction(server: &Server) -> (Value, Value) {
    let add = merged(json!({"type": "function"}), tool("add")["function"].take());
    let mut body =
        json!({"input": [user("Say tiger.")], "tools": [add], "prompt_cache_key": "k", "store": false});
    let turn = server.post(RESPONSES, &body);
    let history = body["input"].as_array_mut().unwrap();
    history.extend(turn["output"].as_array().unwrap().clone());
    history.push(user("Add 2 and 3."));
    (turn, merged(body, json!({"tools": [], "max_output_tokens": 40})))
}

#[test]
fn compaction_keeps_the_cache_and_can_call_nothing() {
    let server = preserving(&[]);
    let (turn, body) = compaction(&server);
    let summary = server.post(RESPONSES, &body);
    assert_eq!(cached(&summary), count(&turn["usage"]["total_tokens"]) - 1);
    assert_eq!(warning_params(&summary), ["tools"]);
    assert!(!summary["output"].to_string().contains("_call"), "{summary}");

    let with_tools = count(&summary["usage"]["input_tokens"]);
    let has_tools =
        |server: &Server, body| count(&server.post(RESPONSES, body)["usage"]["input_tokens"]) == with_tools;
    for stranger in [json!({"prompt_cache_key": "other"}), json!({"cache_salt": "other"})] {
        assert!(!has_tools(&server, merged(body.clone(), stranger)));
    }
    let full = preserving(&["--ctx", &(with_tools + 1).to_string()]);
    assert!(!has_tools(&full, compaction(&full).1));
}
