//! An image reaches the model alike through each protocol, the library and the terminal.

use std::fs;

use ruminate::{ChatRequest, Image, Message, Options, Runtime};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dialogue::{CHAT, user};
use crate::support::files::{path_str, read_json};
use crate::support::images::{
    GLM_HYBRID, QWEN, data_url, fixture, image_part, picture, serve, showing, text_part,
};
use crate::support::protocols::{
    COMPLETIONS, PROTOCOLS, RESPONSES, after_tool, logged_prompt, request, warning_params,
};
use crate::support::server::{assert_contains, failure, ruminate, stdout_of};

/// A picture of 96 x 64 pixels, as each publisher's template and processor write it.
fn markup(model: &str) -> String {
    match model {
        QWEN => format!("<|vision_start|>{}<|vision_end|>", "<|image_pad|>".repeat(3 * 2)),
        _ => format!("<|begin_of_image|>{}<|end_of_image|>", "<|image|>".repeat(4 * 3)),
    }
}

fn short(path: &str, history: Value) -> Value {
    request(path, history, json!({"max_tokens": 1}))
}

#[test]
fn an_image_stands_in_its_place_in_a_message_and_in_a_tools_result() {
    for model in [QWEN, GLM_HYBRID] {
        let server = serve(model, &["--log-prompts"]);
        let expected = format!("Before{}after", markup(model));
        for path in PROTOCOLS {
            let parts =
                json!([text_part("Before"), image_part(path, &picture("grey.png")), text_part("after")]);
            let asked = json!([{"role": "user", "content": parts}]);
            assert_contains(&logged_prompt(&server, path, short(path, asked)), &[&expected]);
            let shown = logged_prompt(&server, path, short(path, after_tool(path, parts)));
            assert_contains(shown.rsplit_once("<tool_response>").unwrap().1, &[&expected]);
        }
        assert_eq!(server.metric("encoded_images_total"), 1);
    }
}

#[test]
fn a_stored_response_keeps_its_image() {
    let server = serve(QWEN, &["--log-prompts"]);
    let first = server.post(RESPONSES, short(RESPONSES, json!([showing(RESPONSES, &picture("grey.png"))])));
    let next = json!({"previous_response_id": first["id"], "input": "And now?", "max_output_tokens": 1});
    server.post(RESPONSES, &next);
    assert_contains(&logged_prompt(&server, RESPONSES, next), &[&markup(QWEN)]);
    assert_eq!(server.metric("encoded_images_total"), 1);
}

#[test]
fn base64_may_be_in_lines_unpadded_or_for_urls_and_typed_markers_stay_text() {
    let server = serve(QWEN, &[]);
    let count = |url: &str, text: &str| {
        let content = json!([{"type": "image_url", "image_url": url}, text_part(text)]);
        let tokens = server.post("/tokenize", json!({"messages": [{"role": "user", "content": content}]}));
        let placeholder = read_json(&fixture(QWEN).join("config.json"))["image_token_id"].take();
        tokens["tokens"].as_array().unwrap().iter().filter(|&token| *token == placeholder).count()
    };
    let url = data_url(&picture("turned.jpg"));
    let (head, data) = url.split_once(',').unwrap();
    let loose = data.replace('+', "-").replace('/', "_").replace('A', "\r\nA").replace('=', "");
    assert_eq!(count(&format!("{},{loose}", head.to_uppercase()), &markup(QWEN)), 6);
}

#[test]
fn no_address_is_fetched_and_no_path_opened() {
    let server = serve(QWEN, &["--log-prompts"]);
    let file = fixture("pictures/grey.png");
    for url in [
        format!("{}/page/icon.svg", server.url),
        format!("file://{}", file.display()),
        path_str(&file).into(),
    ] {
        let part = json!({"type": "image_url", "image_url": {"url": url}});
        let (status, refusal) =
            server.try_post(CHAT, short(CHAT, json!([{"role": "user", "content": [part]}])));
        assert_eq!(status, 400);
        assert_contains(&refusal.to_string(), &["messages[0].content[0]", "data URL"]);
        // An agent cannot take back what a tool gave it.
        let in_result = short(CHAT, after_tool(CHAT, json!([part])));
        assert_contains(&logged_prompt(&server, CHAT, &in_result), &["[image left out"]);
        assert_eq!(warning_params(&server.post(CHAT, in_result)), ["messages[2].content[0]"]);
        assert_eq!(server.try_post(COMPLETIONS, json!({"prompt": "Hi", "image_data": [url]})).0, 400);
    }
    let in_system =
        json!([{"role": "system", "content": [image_part(CHAT, &picture("grey.png"))]}, user("Hi")]);
    assert_eq!(warning_params(&server.post(CHAT, short(CHAT, in_system))), ["messages[0].content[0]"]);
    assert_eq!(server.metric("decoded_images_total"), 0);
}

#[test]
fn a_raw_prompts_placeholders_must_fit_its_images() {
    let server = serve(QWEN, &[]);
    let image = data_url(&picture("grey.png"));
    let complete = |prompt: String, count: usize| {
        server.try_post(
            COMPLETIONS,
            json!({"prompt": prompt, "image_data": vec![&image; count], "max_tokens": 1}),
        )
    };
    // The last token is one of the image's, and comes from its features though all before it is cached.
    let unclosed = markup(QWEN).replace("<|vision_end|>", "");
    assert_eq!([complete(unclosed.clone(), 1).0, complete(unclosed, 1).0], [200, 200]);
    assert_contains(&complete(markup(QWEN), 2).1.to_string(), &["image_data[1]", "6 placeholders"]);
    assert_contains(&complete(markup(QWEN).repeat(2), 1).1.to_string(), &["token 9", "no image"]);
    assert_contains(&complete("<|image_pad|>".repeat(7), 1).1.to_string(), &["image_data[0]", "has 7"]);
}

#[test]
fn the_library_takes_images_if_the_model_sees() {
    let image = Image::new("grey.png", picture("grey.png")).unwrap();
    let mut request = ChatRequest::new([Message::user("Before").with_image(image).with_text("after")]);
    request.sampling.max_tokens = Some(2);
    let runtime = Runtime::load(path_str(&fixture(QWEN)), &Options::default()).unwrap();
    assert_contains(
        &runtime.render(request.clone()).unwrap().text,
        &[&format!("Before{}after", markup(QWEN))],
    );
    runtime.chat(request.clone()).unwrap().wait().unwrap();
    assert_eq!(runtime.stats().encoded_images, 1);
    let blind = Runtime::load("demo", &Options::default()).unwrap();
    assert_contains(&blind.chat(request).err().unwrap().to_string(), &["grey.png", "text only"]);
}

#[test]
fn the_terminal_attaches_a_typed_or_dropped_path_and_saves_its_image() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("my shot.PNG"), picture("grey.png")).unwrap();
    fs::write(folder.path().join("broken.png"), "text").unwrap();
    let server = serve(QWEN, &["--log-prompts"]);
    let chat = |args: &[&str], input: &str| {
        let script = folder.path().join("input");
        fs::write(&script, input).unwrap();
        let mut command = ruminate(&["chat", "--url", &server.url, "--max-tokens", "1"]);
        command.args(args).current_dir(folder.path()).stdin(fs::File::open(script).unwrap());
        command
    };
    let typed = "See 'my shot.PNG' and ./my\\ shot.PNG, not gone.png\n/save first.json\n";
    stdout_of(&mut chat(&[], typed));
    stdout_of(&mut chat(&["--resume", "first.json"], "/retry\n/save second.json\n"));
    let image = image_part(CHAT, &picture("grey.png"));
    let expected = json!([text_part("See"), image, text_part("and"), image, text_part(", not gone.png")]);
    assert_eq!(read_json(&folder.path().join("second.json"))["chats"][0]["messages"][0]["content"], expected);
    assert_contains(&failure(&mut chat(&[], "broken.png\n")), &["broken.png", "no PNG"]);
    stdout_of(&mut chat(&["--stdin"], "broken.png"));
}

#[test]
fn launch_tells_opencode_whether_the_model_sees() {
    for (tokens, sees) in [("40", true), ("0", false)] {
        let server = serve(QWEN, &["--image-tokens", tokens]);
        let printed = stdout_of(&mut ruminate(&["launch", "opencode", "--print", "--url", &server.url]));
        assert_eq!(printed.contains(r#""input":["text","image"]"#), sees, "{printed}");
    }
}
