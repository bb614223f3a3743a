//! Models with real weights. `scripts/candle-pretrained` downloads them and runs these.

use anyhow::{Error, Result};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{bert, t5};
use tokenizers::Tokenizer;

use crate::support::{assert_close, device, host, path};

fn open(name: &str, device: &Device) -> Result<(VarBuilder<'static>, String, Tokenizer)> {
    let folder = path(".tools/models").join(name);
    // SAFETY: nothing writes to the file once it has been downloaded.
    let weights =
        unsafe { VarBuilder::from_mmaped_safetensors(&[folder.join("model.safetensors")], DType::F32, device) }?;
    let mut tokenizer = Tokenizer::from_file(folder.join("tokenizer.json")).map_err(Error::msg)?;
    tokenizer.with_padding(None);
    Ok((weights, std::fs::read_to_string(folder.join("config.json"))?, tokenizer))
}

fn ids(tokenizer: &Tokenizer, text: &str, device: &Device) -> Result<Tensor> {
    Ok(Tensor::new(tokenizer.encode(text, true).map_err(Error::msg)?.get_ids(), device)?.unsqueeze(0)?)
}

#[test]
#[ignore = "it needs the weights that scripts/candle-pretrained downloads"]
fn minilm_embeds_sentences_as_on_the_cpu() -> Result<()> {
    let embed = |device: &Device| {
        let (weights, config, tokenizer) = open("all-MiniLM-L6-v2", device)?;
        let model = bert::BertModel::load(weights, &serde_json::from_str(&config)?)?;
        let long =
            "Share prices fell sharply on Monday, after the central bank raised its interest rate for the third time.";
        let sentences = ["The cat sleeps on the sofa.", "A kitten is napping on the couch.", long].map(|text| {
            let ids = ids(&tokenizer, text, device)?;
            let mean = model.forward(&ids, &ids.zeros_like()?, None)?.mean(1)?;
            Ok(mean.broadcast_div(&mean.sqr()?.sum_all()?.sqrt()?)?)
        });
        anyhow::Ok(Tensor::cat(&sentences.into_iter().collect::<Result<Vec<_>>>()?, 0)?)
    };
    let embeddings = embed(&device())?;
    assert_close(&embeddings, &embed(&Device::Cpu)?, 1e-4);
    let similarities = host(&embeddings.matmul(&embeddings.t()?)?);
    assert!(similarities[1] > 0.5 && similarities[2] < 0.2, "{similarities:?}");
    Ok(())
}

#[test]
#[ignore = "it needs the weights that scripts/candle-pretrained downloads"]
fn t5_translates_as_on_the_cpu() -> Result<()> {
    let translate = |device: &Device| {
        let (weights, config, tokenizer) = open("t5-small", device)?;
        let config: t5::Config = serde_json::from_str(&config)?;
        let mut model = t5::T5ForConditionalGeneration::load(weights, &config)?;
        let source = model.encode(&ids(&tokenizer, "translate English to German: The house is wonderful.", device)?)?;
        let (mut tokens, mut logits) = (vec![config.pad_token_id as u32], Vec::new());
        while tokens.len() < 16 && tokens.last() != Some(&(config.eos_token_id as u32)) {
            let next = model.decode(&Tensor::new(&tokens[tokens.len() - 1..], device)?.unsqueeze(0)?, &source)?;
            tokens.extend(next.argmax(D::Minus1)?.to_vec1::<u32>()?);
            logits.push(next);
        }
        anyhow::Ok((tokenizer.decode(&tokens, true).map_err(Error::msg)?, Tensor::cat(&logits, 0)?))
    };
    let (text, logits) = translate(&device())?;
    assert_eq!(text, "Das Haus ist wunderbar.");
    assert_close(&logits, &translate(&Device::Cpu)?.1, 1e-4);
    Ok(())
}
