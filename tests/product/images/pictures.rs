//! Pictures as people have them: every encoding is seen as Pillow shows it, and a bad one is refused by name.

use serde_json::json;

use crate::support::dialogue::{CHAT, user};
use crate::support::images::{QWEN, data_url, fixture, image_part, picture, serve, showing};
use crate::support::protocols::{COMPLETIONS, PROTOCOLS, after_tool, request};
use crate::support::server::{Server, assert_contains};

/// The log-probabilities of a prompt that shows the picture.
fn scores(server: &Server, bytes: &[u8]) -> Vec<f64> {
    let prompt = server.post("/tokenize", json!({"messages": [showing(CHAT, bytes)]}))["tokens"].take();
    let body = json!({"prompt": prompt, "image_data": [data_url(bytes)], "max_tokens": 0, "echo": true, "logprobs": 0});
    let reply = server.post(COMPLETIONS, body);
    let scores = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    scores.iter().filter_map(|score| score.as_f64()).collect()
}

fn distance(server: &Server, one: &str, other: &str) -> f64 {
    let pairs = scores(server, &picture(one)).into_iter().zip(scores(server, &picture(other)));
    pairs.map(|(one, other)| (one - other).abs()).fold(0.0, f64::max)
}

#[test]
fn each_encoding_is_seen_as_pillow_shows_it() {
    let server = serve(QWEN, &["--dtype", "f32"]);
    let names =
        fixture("pictures").read_dir().unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    let names: Vec<String> = names.filter(|name| !name.contains(".shown.")).collect();
    assert_eq!(names.len(), 14);
    for name in names {
        // Two decoders of a lossy format differ by a level or two.
        let tolerance = if name.ends_with(".jpg") || name == "lossy.webp" { 0.1 } else { 1e-6 };
        let error = distance(&server, &name, &format!("{name}.shown.png"));
        assert!(error < tolerance, "{name}: {error}");
    }
    assert!(distance(&server, "turned.jpg", "mirrored.jpg") > 0.3);
}

/// A JPEG's header, changed to claim this size.
fn jpeg_claiming(name: &str, width: u16, height: u16) -> Vec<u8> {
    let mut bytes = picture(name);
    let frame = bytes.windows(2).position(|marker| matches!(marker, [0xff, 0xc0 | 0xc2])).unwrap();
    bytes[frame + 5..][..4].copy_from_slice([height.to_be_bytes(), width.to_be_bytes()].as_flattened());
    bytes
}

#[test]
fn a_bad_image_gets_a_400_that_names_its_place() {
    let server = serve(QWEN, &[]);
    let cut = |name: &str| picture(name)[..picture(name).len() - 40].to_vec();
    for (bytes, words) in [
        (cut("alpha.png"), "damaged"),
        (cut("animated.gif")[..1500].to_vec(), "damaged"),
        (cut("lossy.webp"), "damaged"),
        (cut("progressive.jpg"), "cut short"),
        (b"<svg/>".to_vec(), "no PNG, JPEG, WebP or GIF"),
        (jpeg_claiming("grey.jpg", 10_000, 10_000), "52 megapixels"),
        (jpeg_claiming("progressive.jpg", 6000, 5000), "26 megapixels"),
    ] {
        for path in PROTOCOLS {
            let (status, refusal) =
                server.try_post(path, request(path, json!([showing(path, &bytes)]), json!({})));
            assert_eq!(status, 400, "{words}");
            assert_contains(&refusal.to_string(), &["[0].content[0]", words]);
            let in_result = after_tool(path, json!([image_part(path, &bytes)]));
            let (status, refusal) = server.try_post(path, request(path, in_result, json!({"stream": true})));
            assert_eq!(status, 400, "{words}");
            assert_contains(&refusal.to_string(), &["[2].", words]);
        }
    }
    assert_eq!(server.metric("encoded_images_total"), 0);
}

#[test]
fn too_many_images_are_refused_before_any_is_decoded() {
    let server = serve(QWEN, &[]);
    let content = vec![image_part(CHAT, &picture("palette.png")); 1001];
    let (status, refusal) =
        server.try_post(CHAT, json!({"messages": [user("Hi"), {"role": "user", "content": content}]}));
    assert_eq!(status, 400);
    assert_contains(&refusal.to_string(), &["messages[1].content[1000]", "1000 images"]);
    assert_eq!(server.metric("decoded_images_total"), 0);
}

#[test]
fn a_changed_byte_anywhere_gives_a_reply_or_a_400() {
    let server = serve(QWEN, &["--image-tokens", "2"]);
    let mut rng = fastrand::Rng::with_seed(0);
    for name in ["palette.png", "animated.gif", "lossless.webp", "lossy.webp", "progressive.jpg", "cmyk.jpg"]
    {
        for _ in 0..25 {
            let mut bytes = picture(name);
            let place = rng.usize(..bytes.len()) >> rng.u32(..4);
            bytes[place] = rng.u8(..);
            let (status, reply) =
                server.try_post(CHAT, json!({"messages": [showing(CHAT, &bytes)], "max_tokens": 1}));
            assert!(matches!(status, 200 | 400), "{name}, byte {place}: {reply}");
        }
    }
}
