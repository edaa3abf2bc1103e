//! With perfect, wrong and random drafters, a real model gives the events of plain decoding, bit for bit.

use serde_json::json;

use crate::engine::Job;
use crate::engine::tests::oracle::OracleDrafter;
use crate::{
    ChatRequest, DeviceChoice, Draft, Event, Message, Options, Quantize, ReplyStream, Runtime, Tool,
    ToolChoice, Usage,
};

const CHOICES: usize = 2;

/// All that a caller receives of a reply, but for its times and the random ids of its calls.
#[derive(Debug, Default, PartialEq)]
struct ReceivedReply {
    tokens: Vec<u32>,
    events: Vec<String>,
}

fn receive(stream: ReplyStream) -> (ReceivedReply, Usage) {
    let mut received = ReceivedReply::default();
    for event in stream.map(Result::unwrap) {
        // Floats print so that they read back exactly.
        received.events.push(match &event {
            Event::Done(reply) => format!("{:?}", reply.finish),
            Event::CallStart { name, .. } => name.clone(),
            other => format!("{other:?}"),
        });
        match event {
            Event::Logprob(entry) => received.tokens.push(entry.token),
            Event::Done(reply) => return (received, reply.usage),
            _ => {}
        }
    }
    panic!("a reply ends with `Done`");
}

fn requests() -> Vec<ChatRequest> {
    let parameters =
        json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    let weather = Tool::new("get_weather", "Weather in a city", parameters);
    let settings: [fn(&mut ChatRequest); 8] = [
        |_| {},
        |request| {
            *request = ChatRequest {
                sampling: request.sampling.clone(),
                ..ChatRequest::new([Message::user("Привет!")])
            }
        },
        |request| request.tool_choice = ToolChoice::Required,
        |request| request.response_schema = Some(json!({"enum": ["a tiger in the night", [1, 2, 3]]})),
        |request| request.thinking_budget = Some(3),
        |request| request.sampling.max_tokens = Some(6),
        |request| {
            request.messages = vec![Message::user("Say lemon night.")];
            request.tools.clear();
            request.sampling.stop = vec!["aid le".into()];
        },
        |request| {
            request.sampling.repetition_penalty = Some(1.5);
            request.sampling.frequency_penalty = 1.0;
            request.sampling.ignore_eos = true;
        },
    ];
    let mut requests = Vec::new();
    for temperature in [0.0, 1.8] {
        for set in settings {
            let question = Message::user("What is the weather in Oslo and Lima?");
            let mut request = ChatRequest::new([question]).with_tools([weather.clone()]);
            request.sampling.temperature = Some(temperature);
            request.sampling.seed = Some(requests.len() as u64);
            request.sampling.logprobs = Some(2);
            request.sampling.max_tokens = Some(50);
            set(&mut request);
            requests.push(request);
        }
    }
    requests
}

/// Runs all requests at once. `prepare` sees each job with its number.
fn run_all(
    draft: Draft,
    draft_tokens: usize,
    prepare: impl Fn(usize, &mut Job),
) -> (Vec<ReceivedReply>, Vec<Usage>) {
    let options = Options {
        devices: vec![DeviceChoice::Cpu],
        threads: Some(2),
        quantize: Some(Quantize::Q8_0),
        draft,
        draft_tokens: Some(draft_tokens),
        ..Options::default()
    };
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/checkpoints/demo-mtp");
    let runtime = Runtime::load(model, &options).unwrap();
    let mut all = Vec::new();
    for request in requests() {
        let (_, mut jobs, streams) = runtime.chat_jobs(request, CHOICES).unwrap();
        for (choice, job) in jobs.iter_mut().enumerate() {
            prepare(all.len() + choice, job);
        }
        runtime.engine.submit_all(jobs).unwrap();
        all.extend(streams);
    }
    all.into_iter().map(receive).unzip()
}

fn acceptance(usages: &[Usage]) -> f32 {
    let sum = |of: fn(&Usage) -> usize| usages.iter().map(of).sum::<usize>() as f32;
    sum(|usage| usage.accepted_draft_tokens) / sum(|usage| usage.draft_tokens)
}

#[test]
fn no_drafter_changes_a_token_or_a_log_probability() {
    let (plain, _) = run_all(Draft::Off, 0, |_, _| {});
    for ending in ["Stop", "ToolCalls", "Length", r#"StopString("aid le")"#] {
        assert!(
            plain.iter().any(|received| received.events.last().unwrap() == ending),
            "none ends in {ending}"
        );
    }
    let assert_same = |received: &[ReceivedReply], label: &str| {
        for (index, (received, plain)) in received.iter().zip(&plain).enumerate() {
            assert_eq!(received, plain, "reply {index}, {label}");
        }
    };
    for (accuracy, draft_tokens, accepted) in [(1.0, 7, 0.7..1.0), (0.0, 2, 0.0..1e-9), (0.6, 4, 0.2..0.4)] {
        let (received, usages) = run_all(Draft::Off, draft_tokens, |index, job| {
            let truth = [&job.prompt[..], &plain[index].tokens].concat();
            job.drafters = vec![Box::new(OracleDrafter::new(truth, accuracy, index as u64))];
        });
        assert_same(&received, &format!("at an accuracy of {accuracy}"));
        assert!(accepted.contains(&acceptance(&usages)), "{} at {accuracy}", acceptance(&usages));
    }
    for draft in [Draft::Ngram, Draft::Mtp, Draft::Auto] {
        let (received, usages) = run_all(draft, 3, |_, _| {});
        assert_same(&received, &format!("{draft:?}"));
        assert!(acceptance(&usages) > 0.1, "{draft:?}");
    }
}
