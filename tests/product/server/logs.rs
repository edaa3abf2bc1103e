//! The log's line for each request, and the live view of those that are open.

use serde_json::{Value, json};

use crate::support::dialogue::{CHAT, PICK, ask, cached, computed, count};
use crate::support::protocols::COMPLETIONS;
use crate::support::server::{Server, assert_contains, wait_for};

fn start(flags: &[&str]) -> Server {
    Server::start(&[&["--log-format", "json"], flags].concat())
}

fn lines(server: &Server, message: &str) -> Vec<Value> {
    let all = server.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>();
    all.into_iter().filter(|line| line["message"] == message).collect()
}

/// The line of the request that ended in this place.
fn line(server: &Server, place: usize) -> Value {
    wait_for("a request's line", || lines(server, "request").len() > place);
    lines(server, "request").remove(place)
}

#[test]
fn a_reply_has_one_line_with_the_counts_that_its_client_got() {
    let server = start(&[]);
    for place in 0..2 {
        server.get("/health");
        let mut response = server.send(CHAT, ask(PICK, json!({"clear_thinking": false})));
        let reply: Value = response.body_mut().read_json().unwrap();
        let line = line(&server, place);
        assert_eq!(line["id"], response.headers()["x-request-id"].to_str().unwrap());
        assert_eq!(
            json!([line["route"], line["status"], line["cause"], line["mode"]]),
            json!(["POST /v1/chat/completions", 200, "stop", "preserved"])
        );
        let counts = ["cached", "computed", "generated"].map(|key| count(&line[key]));
        assert_eq!(counts, [cached(&reply), computed(&reply), count(&reply["usage"]["completion_tokens"])]);
        assert!(line["prefill_speed"].as_f64() > Some(0.0) && line["decode_speed"].as_f64() > Some(0.0));
    }
}

#[test]
fn a_refusal_has_its_cause_and_none_of_the_prompt() {
    let server = start(&["--ctx", "40"]);
    for (place, (path, body, status, cause)) in [
        (CHAT, r#"{"messages": [{"content": "private" "#.into(), 400, "invalid_request"),
        (CHAT, ask(&"private ".repeat(99), json!({})).to_string(), 400, "context_length_exceeded"),
        ("/v1/other?key=private", "{}".into(), 404, "not_found"),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(server.try_post(path, body).0, status);
        let line = line(&server, place);
        assert_eq!(json!([line["status"], line["cause"]]), json!([status, cause]));
    }
    assert!(!server.log().contains("private"));

    let guarded = Server::start(&["--api-key", "sesame"]);
    guarded.get("/metrics");
    wait_for("the refusal", || guarded.log().contains("status=401"));
    assert_contains(&guarded.log(), &[r#"route="GET /metrics""#, "cause=invalid_api_key"]);
}

#[test]
fn a_long_prefill_shows_its_progress_and_a_hang_up_is_logged() {
    let server = start(&["--keep-alive", "0.01", "--prefill-chunk", "8"]);
    let body = json!({"prompt": vec![7; 32_000], "ignore_eos": true, "max_tokens": 700});
    let stream = server.stream(COMPLETIONS, body);
    wait_for("two lines of progress", || lines(&server, "prefilling").len() > 1);
    let progress = lines(&server, "prefilling");
    assert!(count(&progress[0]["computed"]) < count(&progress[1]["computed"]));

    let open = || serde_json::from_str::<Value>(&server.get("/status")).unwrap()["requests"].clone();
    let request = open()[0].clone();
    assert_eq!(
        json!([request["id"], request["state"], request["prompt_tokens"]]),
        json!([progress[0]["id"], "prefilling", 32_000])
    );
    drop(stream);
    let line = line(&server, 0);
    assert_eq!(json!([line["id"], line["cause"]]), json!([request["id"], "cancelled"]));
    assert_eq!(open(), json!([]));
}

#[test]
fn a_client_that_leaves_before_any_answer_is_logged() {
    let server = start(&["--prefill-chunk", "8"]);
    let timeout = Some(std::time::Duration::from_millis(300));
    let request =
        server.agent.post(format!("{}{COMPLETIONS}", server.url)).config().timeout_recv_response(timeout);
    assert!(request.build().send_json(json!({"prompt": vec![7; 32_000]})).is_err());
    let line = line(&server, 0);
    assert_eq!(json!([line["status"], line["cause"]]), json!([499, "cancelled"]));
}
