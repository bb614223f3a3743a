//! Moves between channels on one side, and frames, rows and columns on the other.

/// How a channel's number is made of the place that it stands for, from the slowest part to the fastest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Order {
    /// PyTorch's `PixelShuffle`.
    ChannelTimeRowColumn,
    /// The patches of Wan 2.2 and LTX.
    ChannelColumnRow,
    /// Time, row, column and channel.
    TimeChannel,
}

impl Order {
    /// The steps among the packed channels that go to the next channel, frame, row and column.
    fn strides(self, [time, space]: [usize; 2], channels: usize) -> [usize; 4] {
        let patch = space * space;
        match self {
            Self::ChannelTimeRowColumn => [time * patch, patch, space, 1],
            Self::ChannelColumnRow => [time * patch, patch, 1, space],
            Self::TimeChannel => [1, patch * channels, space * channels, channels],
        }
    }
}

/// Makes each pixel a block of frames, rows and columns, whose values are a strided view of the pixel's channels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shuffle {
    /// In time and in space.
    pub factors: [usize; 2],
    /// The result has `copies` times the same `channels`.
    pub channels: usize,
    pub copies: usize,
    /// The input channel of the block's first value.
    pub first: usize,
    /// The steps among the input's channels that go to the next channel, frame, row and column.
    pub strides: [usize; 4],
}

impl Shuffle {
    /// One that uses each input channel once.
    pub fn new(factors: [usize; 2], channels: usize, order: Order) -> Self {
        Self { factors, channels, copies: 1, first: 0, strides: order.strides(factors, channels) }
    }

    /// Repeats each of `inputs` channels as often as it takes to fill `outputs`, and then shuffles as PyTorch does.
    /// `inputs / outputs` is whole, and is 1 or a product of the first of the factors in time, rows and columns.
    pub fn repeated(factors: [usize; 2], inputs: usize, outputs: usize) -> Self {
        let plain = Self::new(factors, outputs, Order::ChannelTimeRowColumn);
        let repeats = (plain.strides[0] * outputs / inputs).max(1);
        Self { strides: plain.strides.map(|stride| stride / repeats), ..plain }
    }

    pub fn tiled(self, copies: usize) -> Self {
        Self { copies, ..self }
    }

    /// The shuffle that makes only frame `index` of each block.
    pub fn frame(self, index: usize) -> Self {
        Self { factors: [1, self.factors[1]], first: self.first + index * self.strides[1], ..self }
    }

    /// The values in a block, less the copies.
    pub fn block(self) -> usize {
        self.factors[0] * self.factors[1] * self.factors[1] * self.channels
    }
}

/// Packs each block of frames, rows and columns into channels, and takes the mean of each `group` of neighbours.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Unshuffle {
    /// In time and in space.
    pub factors: [usize; 2],
    pub order: Order,
    pub group: usize,
}

impl Unshuffle {
    /// The shape of the convolution's weight that does it to `inputs` channels.
    pub fn shape(self, inputs: usize) -> [usize; 5] {
        let [time, space] = self.factors;
        [inputs * time * space * space / self.group, inputs, time, space, space]
    }

    /// Where that weight is `1 / group`, in row-major order. It is zero elsewhere.
    pub fn taps(self, inputs: usize) -> impl Iterator<Item = usize> {
        let ([_, _, time, space, _], strides) = (self.shape(inputs), self.order.strides(self.factors, inputs));
        let (patch, row) = (space * space, inputs * time * space * space);
        (0..row).map(move |index| {
            let place = [index / (time * patch), index / patch % time, index / space % space, index % space];
            let packed: usize = place.iter().zip(strides).map(|(place, stride)| place * stride).sum();
            packed / self.group * row + index
        })
    }
}
