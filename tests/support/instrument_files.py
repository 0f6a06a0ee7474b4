"""Makes TIFF files with the tags that Thermo Fisher and Zeiss instruments write."""

import io
import struct

import tifffile

FEI_TAG, ZEISS_TAG = 34682, 34118


def encode_tiff(pixels, extra_tags=()):
    stream = io.BytesIO()
    tifffile.imwrite(stream, pixels, extratags=extra_tags, photometric="minisblack")
    return stream.getvalue()


def encode_zeiss_tiff(pixels, stage_um, pixel_size_nm=10.0, rotation_degrees=0.0):
    text = (
        f"0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = {pixel_size_nm} nm\r\n"
        f"AP_STAGE_AT_X\r\nStage at X = {stage_um[0] / 1000:.4f} mm\r\n"
        f"AP_STAGE_AT_Y\r\nStage at Y = {stage_um[1] / 1000:.4f} mm\r\n"
        f"AP_SCANROTATION\r\nScan Rotation = {rotation_degrees:.1f} °\r\n"
        "AP_DATE\r\nDate :6 Jul 2026\r\nAP_TIME\r\nTime :8:20:26\r\n"
    ).encode("latin-1")
    return encode_tiff(pixels, [(ZEISS_TAG, "s", len(text), text, True)])


def encode_fei_tiff(pixels, stage_um, pixel_size_nm=10.0, bar_height=0):
    """The tag's text follows the pixels, as in the instrument's files."""
    height, width = pixels.shape
    text = (
        "[User]\r\nDate=07/06/2026\r\nTime=05:06:40 PM\r\n"
        f"[Scan]\r\nPixelWidth={pixel_size_nm * 1e-9:g}\r\n"
        f"[Stage]\r\nStageX={stage_um[0] * 1e-6:.9g}\r\nStageY={stage_um[1] * 1e-6:.9g}\r\n"
        f"[Image]\r\nResolutionX={width}\r\nResolutionY={height - bar_height}\r\n\0"
    ).encode()
    data = bytearray(encode_tiff(pixels, [(FEI_TAG, "s", len(text), text, True)]))
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        struct.pack_into("<I", data, tiff.pages.first.tags[FEI_TAG].offset + 8, len(data))
    return bytes(data) + text
