//! CLIP's text encoder and its tokenizer. Candle's own has fixed sizes, and lacks the projection that SDXL needs.

use anyhow::{Context, Error, Result, ensure};
use candle_core::{Module, Tensor};
use candle_nn::{Embedding, LayerNorm, Linear, VarBuilder};
use roctane::LoraTarget;
use serde::Deserialize;
use serde_json::Value;
use tokenizers::models::bpe::BPE;
use tokenizers::normalizers::{self, Lowercase, NFC};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer};

use crate::Loader;
use crate::source::{Source, read_json};

const START: &str = "<|startoftext|>";
const END: &str = "<|endoftext|>";
/// CLIP's words: English endings, runs of letters, single digits, and runs of other marks.
const WORD: &str = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    projection_dim: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: usize,
    hidden_act: Activation,
    layer_norm_eps: f64,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Activation {
    QuickGelu,
    Gelu,
}

struct Layer {
    norms: [LayerNorm; 2],
    /// The queries, the keys, the values and the output.
    attention: [Linear; 4],
    mlp: [Linear; 2],
}

impl Layer {
    fn new(config: &Config, weights: VarBuilder) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let norm = |name| candle_nn::layer_norm(width, config.layer_norm_eps, weights.pp(name));
        let linear = |from, to, name: &str| candle_nn::linear(from, to, weights.pp(name));
        let [q, k, v, out] = ["q", "k", "v", "out"].map(|name| linear(width, width, &format!("self_attn.{name}_proj")));
        Ok(Self {
            norms: [norm("layer_norm1")?, norm("layer_norm2")?],
            attention: [q?, k?, v?, out?],
            mlp: [linear(width, inner, "mlp.fc1")?, linear(inner, width, "mlp.fc2")?],
        })
    }

    fn forward(&self, x: &Tensor, config: &Config) -> Result<Tensor> {
        let (normed, tokens) = (x.apply(&self.norms[0])?, x.dim(1)?);
        let heads =
            |linear| normed.apply(linear)?.reshape((1, tokens, config.num_attention_heads, ()))?.transpose(1, 2);
        let [q, k, v, out] = &self.attention;
        let (q, k, v) = (heads(q)?, heads(k)?, heads(v)?);
        let seen = candle_nn::ops::sdpa(&q, &k, &v, None, true, (q.dim(3)? as f32).powf(-0.5), 1.0)?;
        let x = (x + seen.transpose(1, 2)?.flatten_from(2)?.apply(out)?)?;
        let inner = x.apply(&self.norms[1])?.apply(&self.mlp[0])?;
        let inner = match config.hidden_act {
            Activation::QuickGelu => (candle_nn::ops::sigmoid(&(&inner * 1.702)?)? * inner)?,
            Activation::Gelu => inner.gelu_erf()?,
        };
        Ok((x + inner.apply(&self.mlp[1])?)?)
    }
}

pub struct Clip {
    config: Config,
    tokenizer: Tokenizer,
    /// The tokens that start, end and pad a prompt.
    marks: [u32; 3],
    words: Embedding,
    places: Embedding,
    layers: Vec<Layer>,
    norm: LayerNorm,
    projection: Option<Linear>,
}

/// What the families take of a prompt.
pub struct Encoded {
    pub last: Tensor,
    pub last_but_one: Tensor,
    /// One row for the whole prompt.
    pub pooled: Tensor,
}

impl Clip {
    /// The `second` is SDXL's larger one, whose pooled row is projected.
    pub fn load(loader: &Loader, second: bool) -> Result<Self> {
        let (suffix, target) =
            if second { ("_2", LoraTarget::SecondTextEncoder) } else { ("", LoraTarget::TextEncoder) };
        let config: Config = loader.source.json(&format!("text_encoder{suffix}/config.json"))?;
        ensure!(config.max_position_embeddings > 2, "text_encoder{suffix} has no room for a prompt");
        let (tokenizer, marks) = tokenizer(&loader.source, &format!("tokenizer{suffix}"))?;
        loader.load(&format!("text_encoder{suffix}"), target, |files| {
            let (root, width) = (loader.weights(files)?, config.hidden_size);
            // transformers 5 saves some encoders with no prefix.
            let weights =
                if root.contains_tensor("final_layer_norm.weight") { root.clone() } else { root.pp("text_model") };
            let table = |rows, name| candle_nn::embedding(rows, width, weights.pp("embeddings").pp(name));
            let layer = |index| Layer::new(&config, weights.pp("encoder.layers").pp(index));
            let projection = || candle_nn::linear_no_bias(width, config.projection_dim, root.pp("text_projection"));
            Ok(Self {
                words: table(config.vocab_size, "token_embedding")?,
                places: table(config.max_position_embeddings, "position_embedding")?,
                layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
                norm: candle_nn::layer_norm(width, config.layer_norm_eps, weights.pp("final_layer_norm"))?,
                projection: second.then(projection).transpose()?,
                config,
                tokenizer,
                marks,
            })
        })
    }

    pub fn encode(&self, prompt: &str) -> Result<Encoded> {
        let ([start, end, pad], length) = (self.marks, self.config.max_position_embeddings);
        let mut ids = [vec![start], tokens("CLIP", &self.tokenizer, prompt, length - 2)?, vec![end]].concat();
        let ending = ids.iter().take_while(|&&id| id != end).count();
        ids.resize(length, pad);
        let ids = Tensor::from_vec(ids, (1, length), self.words.embeddings().device())?;
        let mut x = self.words.forward(&ids)?.broadcast_add(self.places.embeddings())?;
        let mut last_but_one = x.clone();
        for layer in &self.layers {
            (last_but_one, x) = (x.clone(), layer.forward(&x, &self.config)?);
        }
        let last = x.apply(&self.norm)?;
        let pooled = last.get_on_dim(1, ending)?.contiguous()?.apply(&self.projection.as_ref())?;
        Ok(Encoded { last, last_but_one, pooled })
    }
}

/// The first tokens of a prompt, with no marks around them.
pub fn tokens(reader: &str, tokenizer: &Tokenizer, prompt: &str, most: usize) -> Result<Vec<u32>> {
    let encoding = tokenizer.encode(prompt, false).map_err(Error::from_boxed)?;
    if encoding.len() > most {
        eprintln!("warning: {reader} reads only the first {most} of the prompt's {} tokens", encoding.len());
    }
    Ok(encoding.get_ids().iter().copied().take(most).collect())
}

/// A `tokenizer.json`, without any padding or cutting that was saved in it.
pub fn read_tokenizer(path: &std::path::Path) -> Result<Tokenizer> {
    let mut tokenizer: Tokenizer = read_json::<Value>(path)?.to_string().parse().map_err(Error::from_boxed)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
    Ok(tokenizer)
}

/// The published pipelines have a vocabulary and merges. One that was saved lately has only `tokenizer.json`.
fn tokenizer(source: &Source, folder: &str) -> Result<(Tokenizer, [u32; 3])> {
    let path = source.file(folder, &["vocab.json", "tokenizer.json"])?;
    let mut tokenizer = if path.ends_with("tokenizer.json") {
        read_tokenizer(&path)?
    } else {
        let merges = source.file(folder, &["merges.txt"])?;
        let build = || {
            let pairs = BPE::from_file(&path.to_string_lossy(), &merges.to_string_lossy());
            let mut tokenizer = Tokenizer::new(pairs.unk_token(END.into()).end_of_word_suffix("</w>".into()).build()?);
            let words = Split::new(SplitPattern::Regex(WORD.into()), SplitDelimiterBehavior::Removed, true)?;
            tokenizer
                .with_pre_tokenizer(Some(Sequence::new(vec![words.into(), ByteLevel::new(false, true, false).into()])));
            tokenizer.with_normalizer(Some(normalizers::Sequence::new(vec![NFC.into(), Lowercase.into()])))?;
            Ok(tokenizer)
        };
        build().map_err(Error::from_boxed).with_context(|| format!("cannot read the vocabulary of {folder}"))?
    };
    let settings: Value = read_json(&source.file(folder, &["special_tokens_map.json", "tokenizer_config.json"])?)?;
    let pad = settings["pad_token"].as_str().or(settings["pad_token"]["content"].as_str()).unwrap_or(END);
    let [start, end, padding] = [START, END, pad]
        .map(|mark| tokenizer.token_to_id(mark).with_context(|| format!("{folder} has no token {mark}")));
    tokenizer
        .add_special_tokens([START, END, pad].map(|mark| AddedToken::from(mark, true)))
        .map_err(Error::from_boxed)?;
    Ok((tokenizer, [start?, end?, padding?]))
}
