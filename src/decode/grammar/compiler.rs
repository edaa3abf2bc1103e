//! Compiles grammars on threads of their own, so that only the requests that need one ever wait.
//!
//! llguidance cannot be interrupted. So a caller stops waiting at a deadline or when it is cancelled, a
//! compilation that has not begun by then never does, and one that has goes on into the cache.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use parking_lot::Mutex;
use ruminate_models::Tokenizer;

use super::lark;
use super::spec::{AnswerForm, GrammarSpec};
use crate::cache::{ByteLru, Hash, SaltId, Salts};
use crate::chat::ChatFormat;
use crate::chat::parser::GrammarScope;
use crate::chat::schema::{Validator, Validators};
use crate::{CallSyntax, ChatRequest, Error, Result};

const THREADS: usize = 2;
/// The limit on the wait for a thread, and again on the work.
const DEADLINE: Duration = Duration::from_secs(10);
/// How soon a cancellation is noticed.
const POLL: Duration = Duration::from_millis(10);
/// llguidance recurses through properties, rules and references. Only what it touches is ever resident.
const STACK_BYTES: usize = 256 << 20;
const CACHE_BYTES: usize = 64 << 20;
/// Estimates of a compiled grammar's memory.
const BYTES_PER_GRAMMAR: usize = 256 << 10;
const BYTES_PER_SOURCE_BYTE: usize = 100;

/// A compiled grammar, at its start.
#[derive(Clone)]
pub struct CompiledGrammar {
    pub matcher: Matcher,
    pub scope: GrammarScope,
    /// The request's field that the grammar came from.
    pub param: &'static str,
    pub validators: Arc<Validators>,
    /// Whether an answer may meet the grammar and still break its schema.
    pub is_answer_loose: bool,
    /// The keywords that not even the validators can check, each with its place.
    pub passed_over: Arc<[String]>,
}

type CompileResult = Result<Mutex<CompiledGrammar>>;

/// Where a compilation's result goes.
#[derive(Clone, Copy)]
struct CachePlace {
    key: Hash,
    salt: SaltId,
    /// How often the compiler had forgotten when the request came.
    epoch: u64,
}

pub struct GrammarCompiler {
    tokenizer: Arc<Tokenizer>,
    stop_tokens: Vec<u32>,
    syntax: Option<CallSyntax>,
    python_words: bool,
    /// The factory is built on first use: most servers never see a grammar.
    factory: OnceLock<Result<ParserFactory>>,
    /// Refusals are cached too, as they can take as long.
    cache: ByteLru<(SaltId, Arc<CompileResult>)>,
    /// Counts the calls of `forget`. A compilation may outlast its request, and is not cached if it spans one.
    epoch: Mutex<u64>,
    /// A semaphore: the channel holds one item for each running thread.
    acquire: flume::Sender<()>,
    release: flume::Receiver<()>,
    deadline: Duration,
}

/// The right to run one compilation.
struct ThreadPermit(flume::Receiver<()>);

impl Drop for ThreadPermit {
    fn drop(&mut self) {
        self.0.try_recv().ok();
    }
}

impl GrammarCompiler {
    pub fn new(tokenizer: Arc<Tokenizer>, stop_tokens: Vec<u32>, format: &ChatFormat) -> Self {
        let (acquire, release) = flume::bounded(THREADS);
        let cache = ByteLru::new(CACHE_BYTES);
        Self {
            tokenizer,
            stop_tokens,
            syntax: format.syntax,
            python_words: format.dialect.python_words,
            factory: OnceLock::new(),
            cache,
            epoch: Mutex::new(0),
            acquire,
            release,
            deadline: DEADLINE,
        }
    }

    /// The request's grammar, or `None` if the request leaves its reply free.
    pub fn grammar_for(self: &Arc<Self>, request: &ChatRequest) -> Result<Option<CompiledGrammar>> {
        let Some(spec) = GrammarSpec::of(request)? else { return Ok(None) };
        let key = spec.key(request.cache_salt.as_deref());
        let salt = SaltId::new(request.cache_salt.as_deref().unwrap_or_default());
        let place = CachePlace { key, salt, epoch: *self.epoch.lock() };
        let compiled = match self.cached(&key) {
            Some(compiled) => compiled,
            None => self.compile_on_thread(spec, place, &request.cancelled)?,
        };
        let cached = compiled.as_ref().as_ref().map_err(Error::clone)?.lock();
        // The clone is deep, so that the states that a reply adds to the lexer go when it ends.
        Ok(Some(CompiledGrammar { matcher: cached.matcher.deep_clone(), ..cached.clone() }))
    }

    pub fn forget(&self, salts: Salts) {
        *self.epoch.lock() += 1;
        self.cache.remove_if(|(salt, _)| salts.contains(salt));
    }

    fn cached(&self, key: &Hash) -> Option<Arc<CompileResult>> {
        self.cache.get(key).map(|entry| entry.1.clone())
    }

    fn compile_on_thread(
        self: &Arc<Self>,
        spec: GrammarSpec,
        place: CachePlace,
        cancelled: &AtomicBool,
    ) -> Result<Arc<CompileResult>> {
        self.wait(cancelled, || self.acquire.send_timeout((), POLL).ok())?.ok_or(Error::Busy)?;
        let permit = ThreadPermit(self.release.clone());
        let param = spec.param();
        let compiler = self.clone();
        let (done, outcome) = flume::bounded(1);
        let work = move || {
            let compiled =
                compiler.cached(&place.key).unwrap_or_else(|| compiler.compile_into_cache(&spec, place));
            drop(permit);
            drop(done.send(compiled));
        };
        let thread = std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
        thread.spawn(work).map_err(|_| Error::Busy)?;
        let receive = || match outcome.recv_timeout(POLL) {
            Ok(compiled) => Some(Ok(compiled)),
            Err(flume::RecvTimeoutError::Timeout) => None,
            Err(flume::RecvTimeoutError::Disconnected) => Some(Err("the compiler failed on it".to_owned())),
        };
        let too_slow = || Err(format!("it takes more than {:?} to compile", self.deadline));
        let compiled = self.wait(cancelled, receive)?.unwrap_or_else(too_slow);
        compiled.map_err(|problem| lark::refusal(param, None, &format!("{problem}; simplify it")))
    }

    /// Polls until there is a result. `None` at the deadline.
    fn wait<T>(&self, cancelled: &AtomicBool, mut poll: impl FnMut() -> Option<T>) -> Result<Option<T>> {
        let started = Instant::now();
        loop {
            if cancelled.load(Relaxed) {
                return Err(Error::invalid("cancelled", "was set before the request's grammar was compiled"));
            }
            let outcome = poll();
            if outcome.is_some() || started.elapsed() >= self.deadline {
                return Ok(outcome);
            }
        }
    }

    fn compile_into_cache(&self, spec: &GrammarSpec, place: CachePlace) -> Arc<CompileResult> {
        let compiled = self.compile(spec);
        let source_bytes = compiled.as_ref().map_or(0, |&(_, bytes)| bytes);
        let compiled = Arc::new(compiled.map(|(grammar, _)| Mutex::new(grammar)));
        // A grammar that counted for more than the cache would only empty it.
        let bytes = (BYTES_PER_GRAMMAR + source_bytes * BYTES_PER_SOURCE_BYTE).min(CACHE_BYTES / 2);
        let epoch = self.epoch.lock();
        if *epoch == place.epoch {
            self.cache.put(place.key, Arc::new((place.salt, compiled.clone())), bytes);
        }
        compiled
    }

    /// The compiled grammar, and the length of its source.
    fn compile(&self, spec: &GrammarSpec) -> Result<(CompiledGrammar, usize)> {
        let factory = self.factory.get_or_init(|| self.new_factory()).as_ref().map_err(Error::clone)?;
        // Without a syntax there are no tools, and any will do.
        let syntax = self.syntax.unwrap_or(CallSyntax::Json);
        let written = lark::write(spec, &self.tokenizer, syntax, self.python_words)?;
        let blame = |error: String| self.blame(spec, &error, written.contradiction.as_deref());
        let parser = factory.create_parser(written.grammar).map_err(|error| blame(error.to_string()))?;
        let mut matcher = Matcher::new(Ok(parser));
        let is_answer_loose = written.is_answer_loose || !matcher.grammar_warnings().is_empty();
        let (validators, passed_over) = validators(spec)?;
        let grammar = CompiledGrammar {
            matcher,
            scope: spec.scope,
            param: spec.param(),
            is_answer_loose: is_answer_loose && validators.answer.is_some(),
            validators: Arc::new(validators),
            passed_over: passed_over.into(),
        };
        Ok((grammar, written.bytes))
    }

    /// Finds the one tool or form that fails alone, so that the error can name it.
    fn blame(&self, spec: &GrammarSpec, cause: &str, contradiction: Option<&str>) -> Error {
        // The rest of llguidance's message quotes our rules, which the caller has never seen.
        let cause = cause.lines().next().unwrap_or_default();
        let cause =
            cause.strip_prefix("at ").and_then(|rest| rest.split_once(": ")).map_or(cause, |(_, rest)| rest);
        let cause = match contradiction {
            // llguidance catches its own assertions, such as that on the count of symbols.
            _ if cause.starts_with("panic") => {
                "it is too large or complex to compile; simplify it".to_owned()
            }
            Some(contradiction) => format!("{cause:.300} ({contradiction})"),
            None => format!("{cause:.300}"),
        };
        if usize::from(spec.form.is_some()) + spec.tools.len() == 1 {
            return lark::refusal(spec.param(), spec.tools.first().map(|only| only.tool.name()), &cause);
        }
        let culprit = spec.parts().find_map(|part| self.compile(&part).err());
        culprit.unwrap_or_else(|| lark::refusal(spec.param(), None, &cause))
    }

    fn new_factory(&self) -> Result<ParserFactory> {
        let mut words: Vec<Vec<u8>> =
            self.tokenizer.token_bytes().iter().map(|bytes| bytes.to_vec()).collect();
        // Marked tokens are allowed only where the grammar names them.
        for token in self.tokenizer.added_tokens() {
            words[token.id as usize].insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
        }
        let Some(&first_stop) = self.stop_tokens.first() else {
            return Err(Error::invalid("response_format", "needs a model that has a stop token"));
        };
        let info = TokRxInfo::new(words.len() as u32, first_stop);
        let tokens: TokEnv =
            Arc::new(TrieEnv(TokTrie::from(&info, &words).with_eos_tokens(&self.stop_tokens)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(Error::compute)?;
        factory.quiet();
        // Verbose errors would quote the reply and the whole grammar.
        factory.limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

/// The spec's validators, and the keywords that they cannot check, each with its place.
fn validators(spec: &GrammarSpec) -> Result<(Validators, Vec<String>)> {
    let mut validators = Validators::default();
    let mut passed_over = Vec::new();
    let mut compile = |schema, param, tool: Option<&str>| {
        let validator = Validator::new(schema).map_err(|problem| lark::refusal(param, tool, &problem))?;
        let place = tool.map_or("the response schema".to_owned(), |name| format!("tool `{name}`"));
        passed_over.extend(validator.unchecked.iter().map(|keyword| format!("`{keyword}` in {place}")));
        Ok::<_, Error>(validator)
    };
    if let Some(AnswerForm::Schema(schema)) = &spec.form {
        validators.answer = Some(compile(schema, spec.param(), None)?);
    }
    for callable in spec.tools.iter().filter(|callable| callable.is_strict) {
        let name = callable.tool.name();
        validators.tools.insert(name.to_owned(), compile(callable.tool.parameters(), "tools", Some(name))?);
    }
    Ok((validators, passed_over))
}

struct TrieEnv(TokTrie);

impl TokenizerEnv for TrieEnv {
    fn tok_trie(&self) -> &TokTrie {
        &self.0
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.0.greedy_tokenize(bytes)
    }

    /// No tokenisation is canonical, so the model spells fixed text in the tokens that it prefers.
    fn tokenize_is_canonical(&self) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use ruminate_models::Checkpoint;
    use serde_json::json;

    use super::*;

    fn compiler(deadline: Duration) -> Arc<GrammarCompiler> {
        let demo = Checkpoint::open("demo").unwrap();
        let format = ChatFormat::named("glm-4.7").unwrap();
        let compiler = GrammarCompiler::new(demo.tokenizer.clone(), demo.stop_tokens.clone(), &format);
        Arc::new(GrammarCompiler { deadline, ..compiler })
    }

    fn request(kind: &str) -> ChatRequest {
        ChatRequest { response_schema: Some(json!({"type": kind})), ..ChatRequest::default() }
    }

    fn occupy_all_threads(compiler: &GrammarCompiler) {
        for _ in 0..THREADS {
            compiler.acquire.send(()).unwrap();
        }
    }

    #[test]
    fn plain_chats_and_known_grammars_need_no_thread_but_other_tenants_do() {
        let mut compiler = compiler(DEADLINE);
        compiler.grammar_for(&request("string")).unwrap();
        while Arc::get_mut(&mut compiler).map(|compiler| compiler.deadline = Duration::ZERO).is_none() {
            std::thread::yield_now();
        }
        occupy_all_threads(&compiler);
        assert!(matches!(compiler.grammar_for(&ChatRequest::default()), Ok(None)));
        assert!(matches!(compiler.grammar_for(&request("string")), Ok(Some(_))));
        assert!(matches!(compiler.grammar_for(&request("integer")), Err(Error::Busy)));
        let salted = ChatRequest { cache_salt: Some("other".into()), ..request("string") };
        assert!(matches!(compiler.grammar_for(&salted), Err(Error::Busy)));
    }

    #[test]
    fn forgetting_a_salt_drops_its_grammars_alone() {
        let compiler = compiler(DEADLINE);
        let cached = ["a", "b"].map(|salt| {
            let request = ChatRequest { cache_salt: Some(salt.into()), ..request("string") };
            compiler.grammar_for(&request).unwrap();
            GrammarSpec::of(&request).unwrap().unwrap().key(Some(salt))
        });
        compiler.forget(Salts::One(SaltId::new("a").salt));
        assert_eq!(cached.map(|key| compiler.cached(&key).is_some()), [false, true]);
    }

    #[test]
    fn a_cancelled_request_stops_waiting_and_is_never_compiled() {
        let compiler = compiler(Duration::MAX);
        occupy_all_threads(&compiler);
        let request = request("string");
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| compiler.grammar_for(&request).err());
            request.cancelled.store(true, Relaxed);
            assert!(waiting.join().unwrap().unwrap().to_string().contains("cancelled"));
        });
        assert_eq!(compiler.cache.bytes(), 0);
    }

    #[test]
    fn a_compilation_past_its_deadline_is_refused_and_still_fills_the_cache() {
        let compiler = compiler(Duration::ZERO);
        // The compilation stalls for as long as the factory is being built here.
        compiler.factory.get_or_init(|| {
            let error = compiler.grammar_for(&request("string")).err().unwrap();
            assert!(error.to_string().contains("to compile"), "{error}");
            compiler.new_factory()
        });
        occupy_all_threads(&compiler);
        assert!(matches!(compiler.grammar_for(&request("string")), Ok(Some(_))));
    }
}
