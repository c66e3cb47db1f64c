"""TFRecord shards: the `Format` protocol, and what it takes to recognise and read files that anything wrote."""

from shardstream.formats.tfrecord.describing import describe
from shardstream.formats.tfrecord.foreign import column_advice, select
from shardstream.formats.tfrecord.reading import TFRecordReader as reader
from shardstream.formats.tfrecord.streams import recognise, sniff
from shardstream.formats.tfrecord.survey import merge
from shardstream.formats.tfrecord.text_index import has_text_index
from shardstream.formats.tfrecord.verifying import verify
from shardstream.formats.tfrecord.writing import check_options, writer
